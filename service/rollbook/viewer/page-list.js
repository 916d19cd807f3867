// A run's trajectories, filtered. The filters live in the address, so a view can be shared.

import { get, getRun, getSteps, link, runPath, setAddress } from "./api.js";
import { chart, legend, rewardSeries } from "./chart.js";
import { add, fill, h } from "./dom.js";
import { behind } from "./page-run.js";
import { advantage, badge, card, empty, lastShownAs, marked, number, reward, runHeading, words } from "./parts.js";

const PAGE = 64;
const CHOICES = {
  ending: ["stop", "length", "answered", "done", "repetition_error", "length_limit_error", "turns_limit_error", "failed_error"],
  status: ["trained", "evaluated", "abandoned", "failed", "ready", "scored", "scoring", "sampled"],
  split: ["train", "eval"],
};
const FIELDS = ["text", "step", "min_reward", "max_reward", ...Object.keys(CHOICES), "order"];

export async function listPage({ run: name, query, signal, memory }) {
  const [run, steps, { sets }] = await Promise.all([
    getRun(name, signal),
    getSteps(name, [], { metrics: false }, signal),
    get(runPath(name, "eval-metrics"), { metrics: false }, signal),
  ]);
  const [curve, chips, results] = [h("div"), h("span.chips"), h("div")];
  const series = rewardSeries(steps, sets);
  let search;
  const change = (values) => {
    query = Object.fromEntries(Object.entries({ ...query, ...values }).filter(([, value]) => value != null && value !== ""));
    setAddress(runPath(name, "trajectories"), query);
    for (const field of FIELDS) {
      if (form.elements[field] !== document.activeElement) form.elements[field].value = query[field] ?? "";
    }
    const evaluation = sets.flatMap((set) => set.points).find((each) => each.eval_id === +query.eval_id);
    const chosen = /^\d+$/.test(query.step) ? +query.step : evaluation?.step;
    const onPick = (point) => {
      document.activeElement.blur();
      change({ step: null, eval_id: null, split: null, ...behind(point, sets) });
    };
    fill(curve, chart(series, { height: 120, chosen, onPick }));
    const chip = (label, keys) => h("button.chip", { type: "button", onclick: () => change(Object.fromEntries(keys.map((key) => [key, null]))) }, label);
    fill(chips,
      Object.keys(query).filter((key) => !FIELDS.includes(key)).map((key) => chip(`${words(key)} ${query[key]} ×`, [key])),
      Object.keys(query).length > 0 && chip("Clear", Object.keys(query)),
      query.text && h("a.button.chip", { href: link(runPath(name, "trace"), { text: query.text }) }, "Trace this text"));
    search?.abort();
    search = new AbortController();
    if (memory.address !== location.hash) Object.assign(memory, { address: location.hash, found: { items: [] } });
    fill(results, table(name, query, memory.found, AbortSignal.any([signal, search.signal])));
  };
  const form = filters(change, chips, signal);
  change({});
  return h("div.stack", runHeading(run, "Trajectories"),
    steps.length > 0 && card(["Reward", h("span.muted", "Click a point to filter"), legend(series)], curve), form, results);
}

function filters(change, chips, signal) {
  let timer;
  const read = () => signal.aborted || change(Object.fromEntries(new FormData(form)));
  const oninput = (event) => {
    clearTimeout(timer);
    timer = setTimeout(read, event.target.matches("select") ? 0 : 250);
  };
  const bound = (name, label, more) => h("label.bound", label, h("input", { name, type: "number", ...more }));
  const searching = "Search the text";
  const select = (name, any, options) => h("select", { name, "aria-label": name },
    h("option", { value: "" }, any), options.map(([value, label]) => h("option", { value }, label)));
  const form = h("form.filters", { oninput, onsubmit: (event) => event.preventDefault() },
    h("input", { name: "text", type: "search", maxlength: 1000, placeholder: searching, "aria-label": searching }),
    bound("step", "Step", { min: 0 }),
    bound("min_reward", "Reward ≥", { step: "any" }),
    bound("max_reward", "Reward ≤", { step: "any" }),
    Object.entries(CHOICES).map(([name, values]) => select(name, `Any ${name}`, values.map((each) => [each, words(each)]))),
    select("order", "Newest first", [["oldest", "Oldest first"]]),
    chips);
  return form;
}

/** The filters mean what the page shows: rewards as they are rounded, and a step's evaluations too. */
function asRequest(query) {
  const bound = (text, direction) => (Number.isFinite(+text) ? lastShownAs(+text, direction) : text);
  return { split: "all", ...query, min_reward: bound(query.min_reward, -1), max_reward: bound(query.max_reward, 1) };
}

/** `found` has the `items` loaded so far, and where they go on. It outlives the table. */
function table(run, query, found, signal) {
  const titles = ["Group", "Prompt", "Completion", "Reward", "Advantage", "Tokens", "Ending", "Outcome"];
  const rows = h("table.rollouts", h("thead", h("tr", titles.map((title) => h(`th.${title === "Reward" ? "value" : title.toLowerCase()}`, title)))));
  const footer = h("div.footer");
  const box = h("div", h("div.card.flush", rows), footer);
  let group;
  const append = (item) => {
    const isFirst = group?.id !== item.group_id;
    if (isFirst) group = { id: item.group_id, body: rows.appendChild(h("tbody")) };
    add(group.body, row(run, item, isFirst));
    for (const cell of group.body.querySelectorAll("[rowspan]")) cell.rowSpan = group.body.rows.length;
  };
  const finish = () => {
    if (!group) return fill(box, empty("No trajectories", Object.keys(query).length ? "None match these filters." : "None have been sampled yet."));
    fill(footer, found.after ? h("button", { onclick: more }, "Show more") : h("span.muted", "That is all."));
  };
  const more = async () => {
    fill(footer, h("span.muted.busy", "Searching…"));
    try {
      // A search that is slow answers with short pages, and goes on from where it was.
      for (const wanted = found.items.length + PAGE; found.items.length < wanted && found.after !== null; ) {
        const paging = { limit: wanted - found.items.length, after: found.after };
        const page = await get(runPath(run, "trajectories"), { ...asRequest(query), ...paging }, signal);
        page.items.forEach(append);
        found.items.push(...page.items);
        found.after = page.next;
      }
    } catch (error) {
      return fill(group ? footer : box, h("p.notice.bad", error.message));
    }
    finish();
  };
  found.items.forEach(append);
  if (group) finish();
  else more();
  return box;
}

function row(run, item, isFirst) {
  const to = (...path) => ({ href: link(runPath(run, ...path)) });
  const outcome = item.status === "trained" ? h("span.badge.good", `step ${item.trained_step}`) : badge(item.reason ?? item.status, item.status);
  return h("tr",
    isFirst && [
      h("td.group", { rowspan: 1 }, h("a", { ...to("groups", item.group_id), title: "Compare the group" }, `#${item.group_id}`)),
      h("td.prompt", { rowspan: 1 }, excerpt(to("groups", item.group_id), item.prompt, item.prompt_match, ["prompt", "user"])),
    ],
    h("td.completion", excerpt(to("trajectories", item.trajectory_id), item.completion, item.rollout_match, ["reply"])),
    h("td", reward(item)),
    h("td.advantage", advantage(item.advantage)),
    h("td.tokens.figure", number(item.completion_tokens)),
    h("td", badge(item.ending)),
    h("td", outcome));
}

function excerpt(target, text, match, usualPlaces) {
  if (!match) return h("a.excerpt", target, text.trim() ? text : h("i.muted", "empty"));
  return h("a.excerpt.found", target, !usualPlaces.includes(match.place) && h("span.place", match.place), marked(match.pieces));
}
