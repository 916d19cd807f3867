// What several pages show of branching: kept steps, a run's parent and branches, and the command.

import { link, runPath } from "./api.js";
import { h } from "./dom.js";
import { badge, card, grid, number } from "./parts.js";

export const keptMarks = (run) =>
  run.kept_steps.map((step) => ({ step, href: link(runPath(run.address, "branch"), { step }) }));

export const keptKey = (run) => run.kept_steps.length > 0 && h("span.key.kept", "Kept step");

export function branchEvents(run) {
  const byStep = Map.groupBy(run.branches, (each) => each.parent_step);
  const forks = [...byStep].map(([step, here]) =>
    ({ step, label: here.length > 1 ? `${here.length} branches` : `branch: ${here[0].run}` }));
  return run.parent ? [{ step: run.parent_step, label: `from ${run.parent}` }, ...forks] : forks;
}

export function family(run) {
  const row = (other, kind, step, pair) => [
    [h("a", { href: link(runPath(other.run)) }, other.run), badge(other.status)],
    `${kind}, at step ${number(step)}`,
    `reached step ${number(other.step)}`,
    h("a", { href: link("compare", { run: pair }) }, "Compare"),
  ];
  const rows = run.branches.map((each) => row(each, "a branch", each.parent_step, [run.address, each.run]));
  if (run.servedParent) rows.unshift(row(run.servedParent, "the parent", run.parent_step, [run.servedParent.run, run.address]));
  return rows.length > 0 && card("Related runs", h("div.family", grid([], rows)));
}

export function command(text) {
  const code = h("code.text", text);
  const onclick = async () => {
    // A page has no clipboard object if it came from another machine without TLS.
    getSelection().selectAllChildren(code);
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    button.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  const button = h("button", { type: "button", onclick }, "Copy");
  return h("div.command", code, button);
}
