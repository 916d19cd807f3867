// Numbers as text, and the small parts that every page uses.

import { link, runPath } from "./api.js";
import { fill, h } from "./dom.js";

const TABS = { Curves: [], "Held out": ["held-out"], Trajectories: ["trajectories"], Trace: ["trace"], Branch: ["branch"] };
const TONES = {
  good: ["finished", "trained", "evaluated", "completed"],
  live: ["running"],
  bad: ["failed", "interrupted", "failed_error", "toolfailed", "formaterror", "repeaterror"],
  warn: ["paused", "stopping", "length", "length_limit_error", "turns_limit_error", "repetition_error"],
};

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (Number.isInteger(value) || size >= 1000) return Math.round(value).toLocaleString("en");
  return size < 0.001 ? value.toExponential(1).replace(".0e", "e") : String(+value.toPrecision(3));
}

/** The furthest value from `shown`, going up (1) or down (-1), that `number` still shows as it. */
export function lastShownAs(shown, direction) {
  if (+number(shown).replaceAll(",", "") !== shown) return shown;
  let [inside, outside] = [shown, shown + (direction * Math.abs(shown)) / 10];
  for (let i = 0; i < 60; i++) {
    const middle = (inside + outside) / 2;
    if (number(middle) === number(shown)) inside = middle;
    else outside = middle;
  }
  return inside;
}

export const withError = (value, error) => number(value) + (error == null ? "" : ` ± ${number(+error.toPrecision(2))}`);
export const percent = (share) => `${number(100 * share)}%`;
export const signed = (value) => (value > 0 ? "+" : "") + number(value).replace(/^-/, "−");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([least]) => seconds >= least) ?? [1, "s"];
  return `${size > 1 ? Math.round(seconds / size) : number(+seconds.toPrecision(2))} ${unit}`;
}

export function ago(time) {
  const seconds = Date.now() / 1000 - time;
  return seconds < 60 ? "just now" : `${duration(seconds)} ago`;
}

export function badge(name, title) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(name));
  return h(`span.badge.${tone ?? ""}`, { title }, words(name));
}

/** A failure is not a zero, so it never looks like one. */
export function reward({ reward: value, reason, advantage, origin }) {
  if (value == null) {
    const failedLater = advantage != null && origin !== "given"; // when it was rescored
    const failed = reason === "no_score" || failedLater;
    return h(`span.reward.${failed ? "failed" : "none"}`, failed ? "no score" : "–");
  }
  const strength = Math.min(1, Math.abs(value));
  return h(`span.reward.${value < 0 ? "below" : ""}`, { "--strength": strength }, number(value));
}

export function advantage(value) {
  const tone = value > 0 ? "up" : value < 0 ? "down" : "muted";
  return h(`span.figure.${tone}`, { title: "Advantage" }, signed(value));
}

/** Text in pieces, of which every second is a match. */
export const marked = (pieces) => pieces.map((piece, i) => (i % 2 ? h("mark", piece) : piece));

/** Short facts on one line, each in a node of its own, so that one can change while another is selected. */
export const dotted = (...parts) => parts.filter(Boolean).map((part, i) => [i > 0 && " · ", part]);

export const card = (title, ...content) => h("section.card", h("h2", title), content);
export const notice = (...content) => h("p.notice", content);
/** A sentence of the server's, which puts commands and keys between backticks. */
export const sentence = (text) => text.split(/`([^`]+)`/).map((piece, i) => (i % 2 ? h("code", piece) : piece));
export const empty = (title, ...content) => h("div.empty", h("h2", title), h("p", content));

export function facts(pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== false);
  return h("dl.facts", given.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

export const tile = (name, value, note) => h("div.card.tile", h("span.muted", name), h("b.figure", value), h("span.muted", note));
export const folded = (title, content) => h("details.section", h("summary", title), content);
export const field = (label, input) => h("label.field", h("span", label), input);

/** A table of figures. A row is a list of its cells' contents. */
export const grid = (titles, rows) => h("div.scrolls", h("table.figures-table",
  titles.length > 0 && h("thead", h("tr", titles.map((title) => h("th", title)))),
  h("tbody", rows.map((cells) => h("tr", cells.map((cell) => h("td", cell)))))));

/** Two cells for a mean with its 95% interval: the figures, and a bar on an axis from −reach to +reach. */
export function interval(given, reach) {
  const { mean, low, high } = given;
  const tone = low > 0 ? "good" : high < 0 ? "bad" : "";
  const at = (value) => `${50 + (50 * value) / (reach || 1)}%`;
  return [
    [h(`b.difference.${tone}`, signed(mean)), low != null && h("span.muted", ` (${signed(low)} to ${signed(high)})`)],
    h(`span.interval.${tone}`, { "--low": at(low ?? mean), "--high": at(high ?? mean), "--mean": at(mean), "aria-hidden": "true" }),
  ];
}

export const reachOf = (...intervals) =>
  Math.max(0, ...intervals.filter(Boolean).flatMap(({ mean, low, high }) => [mean, low, high].map(Math.abs)));

/**
 * A part of a page that takes long to fetch. The rest is shown meanwhile, and the answer is kept
 * for when the reader comes back.
 */
export function slowPart({ memory }, doing, load, build) {
  if (memory.answer) return h("div.stack", build(memory.answer));
  const box = h("div.stack", h("p.footer.muted.busy", doing));
  load().then(
    (answer) => fill(box, build((memory.answer = answer))),
    (error) => fill(box, h("p.notice.bad.verbatim", error.message)));
  return box;
}

/** `run` is what `getRun` returns. */
export function runHeading(run, tab) {
  const parent = run.parent && ["branched from ", run.servedParent ? h("a", { href: link(runPath(run.servedParent.run)) }, run.parent) : run.parent, ` at step ${run.parent_step}`];
  return h("div.heading",
    h("div",
      h("h1", run.run, badge(run.status)),
      h("p.muted", dotted(run.model, parent, `started ${ago(run.created_at)}`, run.reason))),
    h("nav.switch", Object.entries(TABS).map(([name, path]) =>
      h("a", { href: link(runPath(run.address, ...path)), "aria-current": name === tab && "page" }, name))));
}
