// One task's rollouts side by side, best first.

import { get, link, runPath } from "./api.js";
import { replies, scores, task } from "./conversation.js";
import { h } from "./dom.js";
import { keptTokens } from "./kept.js";
import { advantage, badge, counted, empty, notice, number, reward, sentence } from "./parts.js";
import { shading } from "./tokens.js";

const MOST_SHADED = 40000; // tokens

export async function groupPage(page) {
  const { run, id, signal } = page;
  const group = await get(runPath(run, "groups", id), {}, signal);
  const tokens = group.trajectories.reduce((sum, each) => sum + each.completion_tokens, 0);
  const inFull = (each) => get(runPath(run, "trajectories", each.trajectory_id), {}, signal);
  const members = tokens > MOST_SHADED ? group.trajectories : await Promise.all(group.trajectories.map(inFull));
  const rewards = members.map((each) => each.reward).filter((each) => each != null);
  const mean = rewards.reduce((sum, each) => sum + each, 0) / rewards.length;
  const segments = members.flatMap((each) => each.rows ?? []).flat();
  const note = tokens > MOST_SHADED ? "These rollouts are long. Open one to see its tokens shaded." : members.find((each) => each.note)?.note;
  const list = (query) => ({ href: link(runPath(run, "trajectories"), query) });
  const best = (a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE);
  return h("div.stack",
    h("div.heading",
      h("div",
        h("h1", `Group ${group.group_id}`, badge(group.status), group.reason && badge(group.reason)),
        h("p.muted", counted(members.length, "rollout"), rewards.length > 0 && ` · mean reward ${number(mean)}`,
          group.trained_step != null && [" · trained in ", h("a", list({ step: group.trained_step }), `step ${group.trained_step}`)],
          " · ", h("a", list({ task_id: group.task_id }), "every try at this task"))),
      segments.some((each) => each.texts) && shading(segments)),
    h("section.card.conversation", task(page, group.task), keptTokens(page, members)),
    note && notice(sentence(note)),
    members.length ? h("div.members", members.toSorted(best).map((each) => member(page, each, group.task)))
      : empty("No rollouts", "This group has not been sampled."));
}

function member(page, rollout, { pictures }) {
  const href = link(runPath(page.run, "trajectories", rollout.trajectory_id));
  return h("article.card.member",
    h("header", reward(rollout), rollout.advantage != null && advantage(rollout.advantage),
      h("span.spacer"), rollout.origin !== "policy" && badge(rollout.origin), badge(rollout.ending),
      h("a", { href }, `#${rollout.trajectory_id}`)),
    h(`div.conversation.narrow.${rollout.episode.length ? "" : "unlabelled"}`, replies(page, rollout, pictures)),
    h("footer", scores(rollout)));
}
