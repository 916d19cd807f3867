// A run's curves, workers and config.

import { get, getSteps, keepFresh, link, runPath } from "./api.js";
import { bySteps, chart, legend, rewardSeries } from "./chart.js";
import { h, update } from "./dom.js";
import { card, duration, facts, notice, number, runHeading, signed, words } from "./parts.js";

const COLUMNS = ["loss", "logprob_gap", "max_staleness", "trained_tokens", "seconds"];
const FIRST = ["completion_tokens", "entropy", "kl", "grad_norm", "truncated_ratio", "turns", "tool_failure_ratio"];

/** The filter for the rollouts behind a point of a curve. */
export function behind(point, evals) {
  if (point.eval_id) return { eval_id: point.eval_id };
  return { step: point.step, split: evals.some((each) => each.step === point.step) ? "train" : null };
}

export async function runPage({ run: name, signal }) {
  const [top, curves, more, state, config] = [h("div"), h("div.stack"), h("div.charts"), h("div"), h("pre.text")];
  const onPick = (point) => (location.hash = link(runPath(name, "trajectories"), behind(point, evals)));
  let steps = [], evals, shown;
  const refresh = async () => {
    const [run, heldOut, fresh] = await Promise.all([
      get(runPath(name), {}, signal),
      get(runPath(name, "held-out"), {}, signal),
      getSteps(name, steps, {}, signal),
    ]);
    [steps, evals] = [fresh, heldOut.points];
    update(top, runHeading(run, "Curves"), tiles(run, steps, heldOut),
      run.pruned.length > 0 && notice(`This run's ${run.pruned.join(" and ")} have been pruned.`));
    update(state, activity(run));
    if (shown === (shown = JSON.stringify([steps.at(-1), heldOut, run.config]))) return;
    const series = rewardSeries(steps, heldOut.points);
    const small = (metric) => smallChart(metric, steps, onPick);
    const [main, others] = metricNames(steps);
    update(curves,
      card(["Reward", h("span.muted", "Click a point for its rollouts"), legend(series)], chart(series, { height: 260, onPick })),
      h("div.charts", main.map(small)));
    update(more, others.map(small));
    update(config, JSON.stringify(run.config, null, 2));
  };
  await refresh();
  keepFresh(signal, refresh);
  const folded = (title, content) => h("details.section", h("summary", title), content);
  return h("div.stack", top, curves, state, folded("More metrics", more), folded("Config", h("div.card", config)));
}

function tiles(run, steps, { points, tasks }) {
  const [last, first, latest] = [steps.at(-1), points[0], points.at(-1)];
  const gain = first !== latest && latest.reward - first.reward;
  const left = run.pace?.seconds_left;
  const tile = (name, value, note) => h("div.card.tile", h("span.muted", name), h("b.figure", value), h("span.muted", note));
  return h("div.tiles",
    tile("Step", number(run.step), run.max_steps && `of ${number(run.max_steps)}${left > 0 ? `, about ${duration(left)} left` : ""}`),
    tile("Reward", number(last?.reward), "at the last step"),
    tile("Held out", number(latest?.reward), gain !== false ? `${signed(gain)} since step ${first.step}, on ${tasks} tasks` : latest && `at step ${latest.step}`),
    tile("Trained tokens a second", number(run.pace?.tokens_per_second), run.pace && `${duration(run.pace.step_seconds)} a step`),
    tile("Log-prob gap", number(steps.findLast((step) => step.logprob_gap != null)?.logprob_gap), "sampler to learner"));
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
