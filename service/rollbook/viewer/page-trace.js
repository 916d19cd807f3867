// How often rollouts show a behaviour, when that began, and which reward taught it.

import { get, getRun, go, link, runPath } from "./api.js";
import { behaviourFields, behaviourIn } from "./behaviour.js";
import { command, keptKey, keptMarks } from "./branching.js";
import { bySteps, chart, heldOutSeries, legend } from "./chart.js";
import { h } from "./dom.js";
import { behind } from "./page-run.js";
import { advantage, card, counted, empty, grid, interval, number, percent, reachOf, reward, runHeading, sentence, slowPart, tile } from "./parts.js";

const EXAMPLES = 8;

export async function tracePage(page) {
  const { run: name, query, signal } = page;
  const run = await getRun(name, signal);
  const behaviour = behaviourIn(query);
  const onsubmit = (event) => {
    event.preventDefault();
    go(runPath(name, "trace"), Object.fromEntries(new FormData(event.target)));
  };
  const load = () => get(runPath(name, "trace"), { ...behaviour, examples: EXAMPLES }, signal);
  return h("div.stack", runHeading(run, "Trace"),
    h("form.card.row", { onsubmit }, behaviourFields(query), h("button.primary", "Trace")),
    Object.keys(behaviour).length ? slowPart(page, "Reading every rollout…", load, (trace) => report(run, trace, behaviour))
      : empty("Which behaviour?", "Give a text, a regular expression or an SQL condition on the ", h("code", "trajectories"),
        " view, to see when it began and which reward taught it. A rollout must meet all that you give."));
}

function report(run, trace, behaviour) {
  const { rise, credit, kept_step: kept } = trace;
  return [
    h("ul.card.findings", trace.findings.map((each) => h("li", sentence(each)))),
    trace.matches > 0 && h("div.tiles",
      tile("Rollouts that show it", percent(trace.matches / trace.rollouts), `${number(trace.matches)} of ${number(trace.rollouts)}`),
      tile("Began to rise", rise ? `step ${number(rise.likely_step)}` : "–", rise ? `from ${percent(rise.rate_before)} to ${percent(rise.rate_after)}` : "no clear rise"),
      tile("Rewarded by", credit.cause ?? "–", `judged on ${counted(credit.groups, "group")}`),
      tile("Last kept step before", kept == null ? "–" : `step ${number(kept)}`, kept != null && "a branch can start there")),
    trace.rollouts > 0 && rates(run, trace, behaviour),
    credit.functions.length > 0 && rewards("What gave it its advantage", credit.functions, credit),
    credit.rescored.length > 0 && rewards("By today's scores", credit.rescored),
    trace.examples.length > 0 && examples(run, trace.examples),
    trace.branch_command && card(
      [`Go again from step ${number(kept)}`, credit.cause && h("span.muted", `Mend ${credit.cause} first`),
        h("a.last", { href: link(runPath(run.address, "branch"), { step: kept }) }, "Name it, or change settings")],
      command(trace.branch_command)),
    run.branches.length > 0 && h("p", h("a.button",
      { href: link("compare", { run: [run.address, ...run.branches.slice(-7).map((each) => each.run)], ...behaviour }) },
      "Compare it with this run's branches")),
  ];
}

function rates(run, { steps, held_out: heldOut, rise }, { text }) {
  const sets = [...Map.groupBy(heldOut, (each) => each.eval_set)].map(([name, points]) => ({ eval_set: name, points }));
  const rate = (each) => (each.rate == null ? null : 100 * each.rate);
  const series = [bySteps("Training", steps, rate), ...heldOutSeries(sets, rate)];
  const events = rise ? [{ step: rise.likely_step, label: `began to rise: step ${rise.likely_step}` }] : [];
  const onPick = (point) => go(runPath(run.address, "trajectories"), { ...behind(point, sets), text });
  // Smoothed, the line would leave the floor before the rise.
  return card(["Share of rollouts", legend(series, keptKey(run))],
    chart(series, { height: 260, unit: "%", isRaw: true, events, kept: keptMarks(run), onPick }));
}

function rewards(title, functions, { advantage: total, cause } = {}) {
  const reach = reachOf(...functions.map((each) => each.difference));
  const name = (each) => [each.function, each.function === cause && h("span.badge.warn", "cause")];
  return card([title, h("span.muted", "Rollouts that show it, less the rest of their group")],
    grid(["Reward", "Weight", "Groups", "Difference, and its 95% interval", ""],
      functions.map((each) => [name(each), number(each.weight), number(each.groups), ...interval(each.difference, reach)])),
    total && h("p.under", h("span.muted", "In advantage, that came to "), interval(total)[0]));
}

function examples(run, items) {
  return card(["Examples", h("span.muted.last", "Reward, advantage")], h("div.examples", items.map((item) =>
    h("a.example", { href: link(runPath(run.address, "trajectories", item.trajectory_id)) },
      h("span.muted", `step ${number(item.step)}`),
      h("span.quoted", item.before, item.match && h("mark", item.match), item.after),
      reward(item), advantage(item.advantage)))));
}
