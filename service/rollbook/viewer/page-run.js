// A run's curves, workers and config.

import { get, getRun, getSteps, go, keepFresh, runPath } from "./api.js";
import { branchEvents, family, keptKey, keptMarks } from "./branching.js";
import { bySteps, chart, legend, rewardSeries } from "./chart.js";
import { h, update } from "./dom.js";
import { card, duration, facts, folded, notice, number, runHeading, signed, tile, words } from "./parts.js";

const COLUMNS = ["loss", "logprob_gap", "max_staleness", "trained_tokens", "seconds"];
const FIRST = ["teacher_kl", "completion_tokens", "entropy", "kl", "grad_norm", "truncated_ratio", "turns", "tool_failure_ratio"];

/** The filter for the rollouts behind a point of a curve. */
export function behind(point, sets) {
  if (point.eval_id) return { eval_id: point.eval_id };
  const isEvaluated = sets.some((set) => set.points.some((each) => each.step === point.step));
  return { step: point.step, split: isEvaluated ? "train" : null };
}

export const bestEvent = ({ best_step: step }) => (step == null ? [] : [{ step, label: `best: step ${step}` }]);

export async function runPage({ run: name, signal }) {
  const [top, curves, more, state, config] = [h("div"), h("div.stack"), h("div.charts"), h("div"), h("pre.text")];
  const onPick = (point) => go(runPath(name, "trajectories"), behind(point, heldOut.sets));
  let steps = [], run, heldOut, shown;
  const refresh = async () => {
    [run, heldOut, steps] = await Promise.all([
      getRun(name, signal),
      get(runPath(name, "eval-metrics"), { metrics: false }, signal),
      getSteps(name, steps, {}, signal),
    ]);
    update(top, runHeading(run, "Curves"), tiles(run, steps, heldOut.sets),
      run.pruned.length > 0 && notice(`This run's ${run.pruned.join(" and ")} have been pruned.`));
    update(state, activity(run));
    if (shown === (shown = JSON.stringify([steps.at(-1), heldOut, run.config, run.kept_steps, run.branches]))) return;
    const series = rewardSeries(steps, heldOut.sets);
    const marks = { kept: keptMarks(run), events: [...bestEvent(heldOut), ...branchEvents(run)] };
    const small = (metric) => smallChart(metric, steps, onPick);
    const [main, others] = metricNames(steps);
    update(curves,
      card(["Reward", h("span.muted", "Click a point for its rollouts"), legend(series, keptKey(run))],
        chart(series, { height: 280, onPick, ...marks })),
      family(run),
      h("div.charts", main.map(small)));
    update(more, others.map(small));
    update(config, JSON.stringify(run.config, null, 2));
  };
  await refresh();
  keepFresh(signal, refresh);
  return h("div.stack", top, curves, state, folded("More metrics", more), folded("Config", h("div.card", config)));
}

function tiles(run, steps, sets) {
  const left = run.pace?.seconds_left;
  return h("div.tiles",
    tile("Step", number(run.step), run.max_steps && `of ${number(run.max_steps)}${left > 0 ? `, about ${duration(left)} left` : ""}`),
    tile("Reward", number(steps.at(-1)?.reward), "at the last step"),
    sets.length ? sets.map((set) => heldOutTile(set, sets.length > 1)) : tile("Held out", number(null)),
    tile("Trained tokens a second", number(run.pace?.tokens_per_second), run.pace && `${duration(run.pace.step_seconds)} a step`),
    tile("Log-prob gap", number(steps.findLast((step) => step.logprob_gap != null)?.logprob_gap), "sampler to learner"));
}

function heldOutTile({ eval_set: name, points, tasks }, isNamed) {
  const [first, latest] = [points[0], points.at(-1)];
  const note = first === latest ? latest && `at step ${latest.step}`
    : `${signed(latest.reward - first.reward)} since step ${first.step}, on ${tasks} tasks`;
  return tile(isNamed ? `Held out: ${name}` : "Held out", number(latest?.reward), note);
}

function metricNames(steps) {
  const all = [...new Set(steps.flatMap((step) => Object.keys(step.metrics)))].sort();
  const functions = all.filter((name) => name.startsWith("reward/") && !name.endsWith("/std"));
  const main = [...(functions.length > 1 ? functions : []), ...FIRST.filter((name) => all.includes(name))];
  if (steps.length) main.push(...COLUMNS);
  return [main, all.filter((name) => name !== "reward" && !main.includes(name))];
}

function smallChart(name, steps, onPick) {
  const series = bySteps(name, steps, (step) => (COLUMNS.includes(name) ? step[name] : step.metrics[name]));
  const last = series.points.findLast((point) => point.y != null);
  return last && card([h("span", words(name)), h("span.figure.last", number(last.y))], chart([series], { onPick }));
}

function activity({ workers, queues, restarts }) {
  const parts = [
    ["Workers", workers.map((each) => [`${each.role} on ${each.host}`, each.waiting_for ? `waits for ${each.waiting_for}` : "busy"])],
    ["Open groups", Object.entries(queues)],
    ["Restarts", Object.entries(restarts)],
  ];
  return h("div.wide", parts.map(([title, pairs]) => pairs.length > 0 && card(title, facts(pairs))));
}
