// Runs, or steps of one run, side by side. The first is the baseline.

import { get, getAll, go, link, runPath } from "./api.js";
import { behaviourFields, behaviourIn } from "./behaviour.js";
import { chart, key, legend } from "./chart.js";
import { h } from "./dom.js";
import { card, counted, empty, folded, grid, interval, notice, number, reachOf, reward, sentence, slowPart, words } from "./parts.js";

export const MOST_SIDES = 8;
const OPEN_FLIPS = 4;

export async function comparePage(page) {
  const { parameters, query, signal } = page;
  const [sides, behaviour] = [parameters.getAll("run"), behaviourIn(query)];
  const runs = await getAll("runs", { order: "newest" }, signal);
  const load = () => get("compare", { run: sides, ...behaviour, flips: 100 }, signal);
  return h("div.stack",
    h("div.heading", h("h1", "Compare")),
    chooser(sides.map(split), runs, query),
    sides.length > 1 ? slowPart(page, "Comparing…", load, report)
      : empty("Choose two runs or more", "To compare two steps of a run, add it twice."));
}

function split(side) {
  const [, run, step] = side.match(/^(.*)@(\d+)$/s) ?? [side, side, ""];
  return { run, step };
}

function chooser(sides, runs, query) {
  const open = (change = (all) => all) => {
    const given = new FormData(form);
    const all = sides.map(({ run }, i) => ({ run, step: given.getAll("step")[i] }));
    go("compare", { run: change(all).map(({ run, step }) => (step ? `${run}@${step}` : run)), ...behaviourIn(Object.fromEntries(given)) });
  };
  const side = ({ run, step }, place) => {
    const others = (all) => all.filter((_, i) => i !== place);
    return h("div.side",
      key({ colour: place }, h("a", { href: link(runPath(run)) }, run)),
      h("input", { name: "step", type: "number", min: 0, value: step, placeholder: "last step", "aria-label": `Step of ${run}` }),
      place === 0 ? h("span.badge", "baseline")
        : h("button.quiet", { type: "button", title: "Make it the baseline", "aria-label": `Make ${run} the baseline`, onclick: () => open((all) => [all[place], ...others(all)]) }, "⇤"),
      h("button.quiet", { type: "button", title: "Remove", "aria-label": `Remove ${run}`, onclick: () => open(others) }, "×"));
  };
  const onchange = (event) => {
    const { run, parent_step: start } = runs[event.target.value];
    const isThere = sides.some((each) => each.run === run && !each.step);
    open((all) => (isThere ? [{ run, step: String(start ?? 0) }, ...all] : [...all, { run }]));
  };
  const form = h("form.card.stack", { onsubmit: (event) => [event.preventDefault(), open()] },
    h("div.sides", sides.map(side), sides.length < MOST_SIDES && h("select", { "aria-label": "Add a run", onchange },
      h("option", { value: "" }, "Add a run…"), runs.map((each, i) => h("option", { value: i }, each.run)))),
    h("div.row", behaviourFields(query), h("button.primary", "Compare")),
    h("p.muted.small", "A text, expression or condition is optional. It adds how often rollouts show that behaviour."));
  return form;
}

function report({ sides, curves, settings, held_out: pairs, notes }) {
  const byLabel = new Map(sides.map((side, colour) => [side.label, { ...side, colour }]));
  const named = (label) => key(byLabel.get(label), label);
  const isMain = (curve) => ["reward", "behaviour"].includes(curve.name);
  const draw = (height) => (curve) => curveCard(curve, byLabel, height);
  return [
    notes.map((each) => notice(sentence(each))),
    h("div.halves", curves.filter(isMain).map(draw(220))),
    card("Settings that differ", settings.length === 0 ? h("p.muted", "None")
      : h("div.settings", grid(["Key", ...sides.map((side) => named(side.label))],
        settings.map(({ key: name, values }) => [h("code", name), ...values.map(setting)])))),
    pairs.map((pair) => difference(pair, byLabel, named)),
    h("div.charts", curves.filter((curve) => !isMain(curve)).map(draw(140))),
  ];
}

const setting = (value) => (value == null ? h("span.muted", "unset") : h("code", typeof value === "string" ? value : JSON.stringify(value)));

function curveCard({ name, eval_set: set, note, series: given }, byLabel, height) {
  const [factor, unit] = name === "behaviour" ? [100, "%"] : [1, ""];
  const series = given.map(({ label, points }) => ({
    name: label, kind: set == null ? "main" : "second", colour: byLabel.get(label)?.colour,
    points: points.map(([x, y]) => ({ x, y: y == null ? null : factor * y })),
  }));
  const events = height > 180 ? [...byLabel.values()].flatMap(eventOf) : [];
  const longestFirst = series.toSorted((a, b) => b.points.length - a.points.length); // or it would hide an earlier step
  return card([words(name), h("span.muted", set == null ? "training" : `held out: ${set}`), height > 180 && legend(series)],
    chart(longestFirst, { height, unit, events }), note && h("p.muted.small", `Not comparable: ${note}`));
}

function eventOf({ label, run, step, parent_step: start }) {
  if (label !== run) return { step, label };
  return start == null ? [] : { step: start, label: `${label} begins` };
}

function difference(pair, byLabel, named) {
  const { baseline, other, measures, flips } = pair;
  const titles = ["baseline", "other"].map((side) => h("span.titled", named(pair[side]), !pair[side].includes("@") && h("span.muted", `step ${number(pair[`${side}_step`])}`)));
  // Measures have units of their own, so each bar has its own scale.
  const row = (each) => [words(each.name), number(each.baseline), number(each.other),
    ...(each.difference ? interval(each.difference, reachOf(each.difference)) : [h("span.muted.wraps", each.note), ""])];
  const reply = (flip, side) => h("a.reply-side", { href: link(runPath(byLabel.get(pair[side]).run, "groups", flip[`${side}_group_id`])) },
    h("span.titled", named(pair[side]), reward({ reward: flip[side] })),
    h("span.text.capped", flip[`${side}_completion`] || h("i.muted", "empty")));
  const flipped = (flip) => h("div.flip",
    h("p", flip.other > flip.baseline ? h("span.badge.good", "better") : h("span.badge.bad", "worse"), h("span.excerpt", flip.prompt)),
    reply(flip, "baseline"), reply(flip, "other"));
  const total = pair.better + pair.worse;
  return card([`Held out: ${pair.eval_set}`, h("span.muted", `${other} against ${baseline}, paired on ${counted(pair.tasks, "task")}`)],
    h("div.stack",
      pair.notes.map((each) => notice(sentence(each))),
      measures.length > 0 && h("div.paired", grid(["Measure", ...titles, "Difference, and its 95% interval", ""], measures.map(row))),
      pair.flipped_by && total === 0 && h("p.muted", `No task flipped, by ${words(pair.flipped_by)}.`),
      flips.length > 0 && h("div.flips",
        h("p", h("b", `${counted(total, "task")} flipped`), ` by ${words(pair.flipped_by)}: `,
          h("span.up", `${number(pair.better)} better`), ", ", h("span.down", `${number(pair.worse)} worse`)),
        flips.slice(0, OPEN_FLIPS).map(flipped),
        flips.length > OPEN_FLIPS && folded(`${flips.length - OPEN_FLIPS} more`, flips.slice(OPEN_FLIPS).map(flipped)))));
}
