// One rollout in full. The arrow keys move through its group.

import { get, link, runPath } from "./api.js";
import { replies, scores, task } from "./conversation.js";
import { h } from "./dom.js";
import { keptTokens } from "./kept.js";
import { advantage, asText, badge, card, counted, facts, notice, number, reward, sentence, words } from "./parts.js";
import { sequence, shading } from "./tokens.js";

const NEUTRAL = { top_p: 1, top_k: 0, min_p: 0, presence_penalty: 0, frequency_penalty: 0, repetition_penalty: 1, top_logprobs: 0 };

export async function trajectoryPage(page) {
  const { run, id, signal } = page;
  const rollout = await get(runPath(run, "trajectories", id), {}, signal);
  const siblings = await get(runPath(run, "trajectories"), { group_id: rollout.group_id, order: "oldest", limit: 256 }, signal);
  page.trail.splice(-1, 0, [`Group ${rollout.group_id}`, runPath(run, "groups", rollout.group_id)]);
  const columns = Object.entries(rollout.task.columns);
  return h("div.stack",
    h("div.heading",
      h("h1", `Trajectory ${rollout.trajectory_id}`, badge(rollout.status), rollout.reason && badge(rollout.reason)),
      rollout.rows.length > 0 && shading(rollout.rows.flat())),
    h("div.split",
      h("div.stack",
        h("section.card.conversation", task(page, rollout.task), keptTokens(page, [rollout]), replies(page, rollout, rollout.task.pictures)),
        rollout.note && notice(sentence(rollout.note)),
        rollout.rows.map((row, i) => card(
          [`As the model saw it${rollout.rows.length > 1 ? `, sequence ${i + 1}` : ""}`,
            h("span.muted", counted(row.reduce((sum, each) => sum + each.ids.length, 0), "token"))],
          sequence(row)))),
      h("aside.stack",
        card(["Reward", h("span.last", reward(rollout))], scores(rollout)),
        rollout.teacher && card("Teacher", teacher(rollout.teacher)),
        card(["Its group", h("a.last", { href: link(runPath(run, "groups", rollout.group_id)) }, "Side by side")],
          neighbours(page, siblings.items, rollout.trajectory_id)),
        card("Facts", about(run, rollout)),
        columns.length > 0 && card("The task's columns", columns.map(([name, value]) => [h("p.muted", name), h("div.text.capped", asText(value))])))));
}

function neighbours({ run, signal }, items, id) {
  const href = (item) => link(runPath(run, "trajectories", item.trajectory_id));
  const place = items.findIndex((item) => item.trajectory_id === id);
  addEventListener("keydown", (event) => {
    const next = items[place + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
    if (next && !event.altKey && !event.metaKey) location.replace(href(next));
  }, { signal });
  return h("nav.neighbours", { title: "← and → move through the group" },
    items.map((item, i) => h("a", { href: href(item), "aria-current": i === place && "page" }, reward(item))));
}

function teacher({ teacher: name, version, logprob, kl, error }) {
  return [
    facts([["Name", name], ["Version", version], ["Log-prob", logprob != null && number(logprob)], ["KL a token", kl != null && number(kl)]]),
    error && h("p.text.error", error),
  ];
}

function about(run, rollout) {
  const list = (query, text) => h("a", { href: link(runPath(run, "trajectories"), query) }, text);
  const logprobs = rollout.rows.flat().flatMap((each) => each.logprobs ?? []).filter((each) => each != null);
  const settings = Object.entries(rollout.sampling ?? {}).filter(([name, value]) => typeof value === "number" && value !== NEUTRAL[name]);
  return facts([
    ["Advantage", rollout.advantage != null && advantage(rollout.advantage)],
    ["Ending", badge(rollout.ending)],
    ["Origin", rollout.origin !== "policy" && rollout.origin],
    ["Trained in", rollout.trained_step != null && list({ step: rollout.trained_step }, `step ${rollout.trained_step}`)],
    ["Held out in", rollout.eval_id != null && list({ eval_id: rollout.eval_id }, `evaluation ${rollout.eval_id}`)],
    ["Sampled by", rollout.policy_version != null && list({ policy_version: rollout.policy_version }, `version ${rollout.policy_version}`)],
    ["Task", list({ task_id: rollout.task_id }, asText(rollout.task.key))],
    ["Prompt tokens", number(rollout.prompt_tokens)],
    ["Sampled tokens", number(rollout.completion_tokens)],
    ["Mean log-prob", logprobs.length > 0 && number(logprobs.reduce((sum, each) => sum + each) / logprobs.length)],
    ...settings.map(([name, value]) => [name[0].toUpperCase() + words(name).slice(1), number(value)]),
  ]);
}
