// Tokens, shaded by how unlikely they were, by a teacher's objection, or by their version.

import { fill, h, hideTip, showTip } from "./dom.js";
import { counted, facts, number } from "./parts.js";

const MODES = { logprob: "Log-prob", teacher: "Teacher", version: "Version", plain: "Plain" };
const REMEMBERED = "rollbook.shade";
const DARKEST = 5; // nats
const LONG_CONTEXT = 1500; // characters
const COLOURS = 6;

/** The switch between shadings, and the legend of the chosen one. CSS does the rest. */
export function shading(segments) {
  const versions = [...new Set(segments.map((each) => each.version))].filter((each) => each != null);
  const modes = Object.keys(MODES).filter((mode) => mode !== "teacher" || segments.some((each) => each.teacher_logprobs));
  const buttons = modes.map((mode) =>
    h("button", { value: mode, onclick: () => { localStorage.setItem(REMEMBERED, mode); choose(mode); } }, MODES[mode]));
  const choose = (mode) => {
    document.body.dataset.shade = mode;
    for (const button of buttons) button.setAttribute("aria-pressed", button.value === mode);
  };
  choose(modes.find((mode) => mode === localStorage.getItem(REMEMBERED)) ?? "logprob");
  return h("div.shading",
    h("span.legend.of-logprob", "likely", h("span.ramp"), "unlikely"),
    h("span.legend.of-teacher", "agrees", h("span.ramp"), "finds it less likely"),
    h("span.legend.of-version", versions.sort((a, b) => a - b).map((version) =>
      h("span.swatch", { "--version": colour(version) }, `version ${version}`))),
    h("div.switch", { role: "group", "aria-label": "Shade tokens by" }, buttons));
}

export function sampled(segment) {
  const tokens = segment.ids.map((id, i) => {
    const logprob = segment.logprobs[i];
    const objection = segment.teacher_logprobs ? logprob - segment.teacher_logprobs[i] : 0;
    const token = h("span.token", { "--heat": heat(-logprob), "--objection": heat(objection) }, segment.texts?.[i] ?? `${id} `);
    if (segment.texts?.[i].includes("\n")) token.classList.add("breaks");
    return Object.assign(token, { place: i });
  });
  const describe = (event) => {
    const i = event.target.place;
    if (i == null) return hideTip();
    const logprob = segment.logprobs[i];
    showTip(event, segment.texts && h("code", JSON.stringify(segment.texts[i])), facts([
      ["Probability", logprob != null && `${number(100 * Math.exp(logprob))}%`],
      ["Log-prob", number(logprob)],
      ["Teacher's log-prob", segment.teacher_logprobs && number(segment.teacher_logprobs[i])],
      ["Id", String(segment.ids[i])],
      ["Version", segment.version],
      ["Trained", !segment.trained && "never"],
    ]));
  };
  const listeners = { onpointermove: describe, onpointerleave: hideTip };
  return h(`span.sampled.${segment.trained ? "" : "untrained"}`,
    { "--version": colour(segment.version), ...listeners }, tokens);
}

/** One sequence in full: the template, the context and what was sampled. */
export function sequence(segments) {
  return h("div.text.sequence", segments.map((segment) => {
    if (segment.kind === "sampled") return sampled(segment);
    if (segment.kind === "context") return context(segment.texts?.join("") ?? `${segment.ids.join(" ")} `);
    return h("span.badge", `picture ${segment.picture + 1}: ${counted(segment.ids.length, "token")}`);
  }));
}

function context(text) {
  const span = h("span.muted");
  if (text.length <= LONG_CONTEXT) return fill(span, text);
  const end = LONG_CONTEXT / 3;
  const more = h("button.more", { onclick: () => fill(span, text) }, counted(text.length - 2 * end, "more character"));
  return fill(span, text.slice(0, end), more, text.slice(-end));
}

const heat = (nats) => (Math.min(1, Math.max(0, nats) / DARKEST) ** 0.7).toFixed(2);
const colour = (version) => `var(--version-${((version % COLOURS) + COLOURS) % COLOURS})`;
