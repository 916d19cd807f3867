// What each held-out set measured at each evaluation, with standard errors, and the best step.

import { get, getRun, go, keepFresh, link, runPath } from "./api.js";
import { chart } from "./chart.js";
import { h, update } from "./dom.js";
import { bestEvent } from "./page-run.js";
import { card, counted, empty, field, folded, grid, number, runHeading, withError, words } from "./parts.js";

export async function heldOutPage({ run: name, signal }) {
  const [top, body] = [h("div"), h("div.stack")];
  let shown;
  const refresh = async () => {
    const [run, heldOut] = await Promise.all([getRun(name, signal), get(runPath(name, "eval-metrics"), {}, signal)]);
    update(top, runHeading(run, "Held out"));
    if (shown === (shown = JSON.stringify(heldOut))) return;
    const sets = heldOut.sets.filter((set) => set.points.length);
    update(body, sets.length ? [twoSteps(name, sets, heldOut.best_step), sets.map((set, i) => section(name, set, i + 1, heldOut))]
      : empty("No evaluations yet", "They come from the tasks in ", h("code", "data.eval"), "."));
  };
  await refresh();
  keepFresh(signal, refresh);
  return h("div.stack", top, body);
}

function twoSteps(run, sets, best) {
  const steps = [...new Set(sets.flatMap((set) => set.points.map((point) => point.step)))].sort((a, b) => a - b);
  const choice = (label, chosen) => field(label, h("select", { name: "step" },
    steps.map((step) => h("option", { value: step, selected: step === chosen }, `${step}${step === best ? " (best)" : ""}`))));
  const onsubmit = (event) => {
    event.preventDefault();
    go("compare", { run: new FormData(event.target).getAll("step").map((step) => `${run}@${step}`) });
  };
  return h("form.card.row", { onsubmit },
    h("div.lead",
      h("h2", best == null ? "No best step is kept" : `The best step is ${number(best)}`),
      h("p.muted", best != null && ["Of the trained steps that are kept, it scored highest. ", h("code", "rollbook export --best"), " writes it."])),
    steps.length > 1 && [choice("From step", steps[0]), choice("To step", steps.at(-1)), h("button.primary", "Compare")]);
}

function section(run, { eval_set: name, points }, colour, heldOut) {
  const names = [...new Set(points.toReversed().flatMap((point) => Object.keys(point.metrics)))];
  const roles = (point) => [point === points[0] && "first", point.step === heldOut.best_step && "best", point === points.at(-1) && "latest"].filter(Boolean);
  const rollouts = (point) => [runPath(run, "trajectories"), { eval_id: point.eval_id }];
  const step = (point) => [
    h("a", { href: link(...rollouts(point)) }, `step ${number(point.step)}`),
    roles(point).map((role) => h(`span.badge.${role === "best" ? "good" : ""}`, role)),
  ];
  const small = (metric) => {
    const series = { name: words(metric), kind: "second", colour };
    series.points = points.map((point) => ({ x: point.step, y: point.metrics[metric]?.value, error: point.metrics[metric]?.stderr, source: point }));
    return card(words(metric), chart([series], { height: 150, events: bestEvent(heldOut), onPick: (point) => go(...rollouts(point)) }));
  };
  const main = points.filter((point) => roles(point).length);
  const middling = names.filter((metric) => metric.startsWith("pass@")).slice(1, -1); // too many to draw
  return h("section.stack.set",
    h("h2", name, h("span.muted", counted(points.at(-1).metrics.reward?.tasks ?? 0, "task"))),
    h("div.beside",
      h("div.card", grid(["Mean ± standard error", ...main.map(step)], names.map((metric) => [words(metric), ...main.map((point) => figure(point.metrics[metric]))]))),
      points.length > 1 && h("div.charts", names.filter((metric) => !middling.includes(metric)).map(small))),
    points.length > main.length && folded(`All ${points.length} evaluations`, h("div.card",
      grid(["", ...names.map(words)], points.map((point) => [step(point), ...names.map((metric) => figure(point.metrics[metric]))])))));
}

function figure(metric) {
  const [value, error] = withError(metric?.value, metric?.stderr).split(/(?= ±)/);
  return h("span", { title: metric && counted(metric.tasks, "task") }, value, h("span.muted", error));
}
