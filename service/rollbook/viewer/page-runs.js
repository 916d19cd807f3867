// The runs, each with its reward curve. Some can be ticked, and then compared.

import { get, keepFresh, link, runPath, setAddress } from "./api.js";
import { chart, rewardSeries } from "./chart.js";
import { fill, h, update } from "./dom.js";
import { MOST_SIDES } from "./page-compare.js";
import { ago, badge, counted, dotted, empty, notice, number } from "./parts.js";

const RUNS = 24;
const STEPS = 300;

export async function runsPage({ query: { name, after }, parameters, signal }) {
  const [list, bar] = [h("div.stack"), h("div.choice")];
  const curves = new Map();
  const chosen = new Set(parameters.getAll("chosen"));
  let shown, asked = 0, next;
  const showChoice = () => {
    setAddress("", { name, after, chosen: [...chosen] });
    for (const box of list.querySelectorAll("[type=checkbox]")) {
      box.checked = chosen.has(box.value);
      box.disabled = !box.checked && chosen.size >= MOST_SIDES;
    }
    list.querySelector(".footer a")?.setAttribute("href", link("", { name, after: next, chosen: [...chosen] }));
    fill(bar, chosen.size > 0 && [
      h("button", { onclick: () => [chosen.clear(), showChoice()] }, "Clear"),
      h("a.button.primary", { href: link("compare", { run: [...chosen] }) }, `Compare ${counted(chosen.size, "run")}`),
    ]);
  };
  const refresh = async () => {
    const mine = ++asked;
    const page = await get("runs", { name, after, limit: RUNS }, signal);
    const cards = await Promise.all(page.items.map((run) => withCurve(run, curves, signal)));
    if (signal.aborted || mine !== asked || shown === (shown = JSON.stringify([page, name]))) return;
    next = page.next;
    update(list,
      cards.length ? h("div.runs", cards.map(runCard)) : name ? empty("No such run", "Try fewer letters.")
        : empty("No runs yet", "Start one with ", h("code", "rollbook train CONFIG"), "."),
      next && h("p.footer", h("a.button", "Older runs")),
      page.unreadable.map(({ folder, detail }) => notice(h("b", folder), ` cannot be read. ${detail}`)));
    showChoice();
  };
  const oninput = (event) => {
    [name, after] = [event.target.value, null];
    refresh().catch(() => {}); // the next one says what is wrong
  };
  list.addEventListener("change", ({ target }) => [target.checked ? chosen.add(target.value) : chosen.delete(target.value), showChoice()]);
  await refresh();
  keepFresh(signal, refresh);
  const search = h("input", { type: "search", maxlength: 1000, placeholder: "Find a run", "aria-label": "Find a run", value: name, oninput });
  return [h("div.heading", h("h1", "Runs"), h("span.spacer"), bar, search), list];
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
  return h("div.choosable",
    h("a.card.run", { href: link(runPath(run.run)) },
      h("h2", h("span", run.run), badge(run.status, run.reason)),
      h("p.muted", dotted(run.parent && `from ${run.parent} at step ${run.parent_step}`, run.model, ago(run.created_at))),
      chart(rewardSeries(steps, [{ points: evals }]), { height: 72, bare: true }),
      h("div.figures",
        figure("Step", number(run.step) + (run.max_steps ? ` / ${number(run.max_steps)}` : "")),
        figure("Reward", number(steps.at(-1)?.reward)),
        figure("Held out", number(evals.at(-1)?.reward)))),
    h("label.tick", h("input", { type: "checkbox", value: run.run, "aria-label": `Compare ${run.run}` }), "Compare"));
}
