// A task, a rollout's replies with their tool calls, and its scores.

import { h } from "./dom.js";
import { asText, badge, duration, notice, number } from "./parts.js";
import { picture } from "./picture.js";
import { sampled } from "./tokens.js";

const LONG_MESSAGE = 600; // characters

export function task(page, { prompt, answer, pictures }) {
  const messages = Array.isArray(prompt) ? prompt : [{ role: "prompt", content: prompt }];
  return [
    gallery(page, pictures),
    messages.map((each) => message(each.role, written(each), each.role === "system")),
    answer != null && message("expected", asText(answer), true),
  ];
}

/** Replies are shaded if the rollout has its `rows`, and these have their texts. */
export function replies(page, rollout, given) {
  const segments = (rollout.rows ?? []).flat().filter((each) => each.kind === "sampled");
  const reply = (text, turn) => {
    const own = segments.filter((each) => turn == null || each.turn === turn);
    return h("div.text.reply", own[0]?.texts ? own.map(sampled) : text || h("i.muted", "empty"));
  };
  const fromTools = rollout.pictures.filter((each) => !given.some((p) => p.digest === each.digest));
  return [
    rollout.episode.length ? rollout.episode.map((each) => turn(each, reply)) : labelled("reply", reply(rollout.completion)),
    fromTools.length > 0 && labelled("from tools", gallery(page, fromTools)),
    rollout.final_answer != null && rollout.final_answer !== rollout.completion && message("final answer", rollout.final_answer),
    rollout.episode_error && h("p.notice.bad", rollout.episode_error),
  ];
}

export function scores(rollout) {
  if (!rollout.scores.length) return h("p.muted", "No scores");
  return h("ul.scores", rollout.scores.map((score) =>
    h(`li.${score.counted ? "" : "replaced"}`,
      { title: `Version ${score.version}${score.counted ? "" : ", replaced by a rescoring"}` },
      h("span", score.function),
      score.error ? badge("failed") : h("span.figure", score.value == null ? "not applicable" : number(score.value)),
      score.error && h("p.text.error", score.error))));
}

function written({ content, tool_calls: calls }) {
  return [content, calls?.length && JSON.stringify(calls)].filter(Boolean).map(asText).join("\n");
}

function turn(each, reply) {
  const label = [`turn ${each.turn}`, each.state !== "completed" && badge(each.state),
    each.reward != null && h("div.muted", `reward ${number(each.reward)}`),
    each.advantage != null && h("div.muted", `advantage ${number(each.advantage)}`)];
  return [
    labelled(label, reply(each.completion, each.turn), each.calls.map(call)),
    each.observation != null && message("environment", each.observation, true),
    each.rewrite && notice(`The context was rewritten here: ${each.rewrite}`),
  ];
}

function call({ tool, arguments: given, result, failure, seconds }) {
  return h(`details.call.${failure ? "bad" : ""}`, { open: result.length < LONG_MESSAGE },
    h("summary", h("b", tool || "malformed call"), failure && badge(failure), h("span.muted", duration(seconds))),
    given && h("div.text.muted", given) || null,
    h("div.text.result", result));
}

function message(role, text, folds = false) {
  const whole = h("div.text", text);
  const folded = () => h("details.fold", h("summary", `${text.slice(0, 140)}…`), whole);
  return labelled(role, folds && text.length > LONG_MESSAGE ? folded() : whole);
}

const labelled = (label, ...content) => h("div.message", h("div.role", label), h("div.said", content));
const gallery = (page, pictures) =>
  pictures.length > 0 && h("div.gallery", pictures.map((each) => picture(page, each)));
