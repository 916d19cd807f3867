// The store's runs, each with its reward curve.

import { get, keepFresh, link, runPath, setAddress } from "./api.js";
import { chart, rewardSeries } from "./chart.js";
import { h, update } from "./dom.js";
import { ago, badge, dotted, empty, number } from "./parts.js";

const RUNS = 24;
const STEPS = 300;

export async function runsPage({ query, signal }) {
  const list = h("div");
  const curves = new Map();
  let shown, asked = 0;
  const refresh = async () => {
    const mine = ++asked;
    const { items, next } = await get("runs", { ...query, limit: RUNS }, signal);
    const cards = await Promise.all(items.map((run) => withCurve(run, curves, signal)));
    if (mine !== asked || shown === (shown = JSON.stringify([items, query]))) return;
    update(list,
      items.length ? h("div.runs", cards.map(runCard)) : query.name ? empty("No such run", "Try fewer letters.")
        : empty("No runs yet", "Start one with ", h("code", "rollbook train CONFIG"), " on this store."),
      next && h("p.footer", h("a.button", { href: link("", { ...query, after: next }) }, "Older runs")));
  };
  const oninput = (event) => {
    query = { name: event.target.value };
    setAddress("", query);
    refresh();
  };
  await refresh();
  keepFresh(signal, refresh);
  const search = h("input", { type: "search", placeholder: "Find a run", "aria-label": "Find a run", value: query.name, oninput });
  return [h("div.heading", h("h1", "Runs"), search), list];
}

async function withCurve(run, curves, signal) {
  const key = JSON.stringify(run);
  if (!curves.has(key)) {
    const [steps, heldOut] = await Promise.all([
      get(runPath(run.run, "steps"), { limit: STEPS, metrics: false }, signal),
      get(runPath(run.run, "held-out"), {}, signal),
    ]);
    const first = steps.items.at(-1)?.step - 1;
    curves.set(key, { steps: steps.items.reverse(), evals: heldOut.points.filter((each) => !(each.step < first)) });
  }
  return { run, ...curves.get(key) };
}

function runCard({ run, steps, evals }) {
  const figure = (name, value) => h("div", h("span.muted", name), h("b.figure", value));
  return h("a.card.run", { href: link(runPath(run.run)) },
    h("h2", h("span", run.run), badge(run.status, run.reason)),
    h("p.muted", dotted(run.model, ago(run.created_at))),
    chart(rewardSeries(steps, evals), { height: 72, bare: true }),
    h("div.figures",
      figure("Step", number(run.step) + (run.max_steps ? ` / ${number(run.max_steps)}` : "")),
      figure("Reward", number(steps.at(-1)?.reward)),
      figure("Held out", number(evals.at(-1)?.reward))));
}
