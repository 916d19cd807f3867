// The command that starts a new run from a kept step. The viewer itself starts nothing.

import { get, getRun, getSteps, runPath, setAddress } from "./api.js";
import { branchEvents, command, family, keptKey, keptMarks } from "./branching.js";
import { chart, legend, rewardSeries } from "./chart.js";
import { fill, h } from "./dom.js";
import { bestEvent } from "./page-run.js";
import { card, empty, field, runHeading } from "./parts.js";

export async function branchPage({ run: name, query, parameters, signal }) {
  const [run, steps, heldOut] = await Promise.all([
    getRun(name, signal),
    getSteps(name, [], { metrics: false }, signal),
    get(runPath(name, "eval-metrics"), { metrics: false }, signal),
  ]);
  const kept = run.kept_steps;
  if (!kept.length) return h("div.stack", runHeading(run, "Branch"), empty("No step is kept", "A branch starts from a checkpoint."), family(run));

  const [curve, result] = [h("div"), h("div")];
  const series = rewardSeries(steps, heldOut.sets);
  const asked = query.step ?? String(kept.at(-1));
  const choices = kept.map(String).includes(asked) ? kept : [asked, ...kept]; // the server says what is wrong with it
  const inputs = {
    step: h("select", choices.map((step) => h("option", { value: step, selected: String(step) === asked }, step))),
    config: h("input.code", { value: query.config, placeholder: "CONFIG", spellcheck: "false" }),
    name: h("input", { value: query.name, placeholder: "made up if empty", spellcheck: "false" }),
    set: h("textarea.code", { rows: 3, placeholder: "learner.learning_rate=1e-5", spellcheck: "false" }, parameters.getAll("set").join("\n")),
  };
  const config = Object.assign(field("This run's config file, which it did not record", inputs.config), { hidden: !query.config });
  let latest;
  const change = async () => {
    const values = Object.fromEntries(Object.entries(inputs).map(([key, input]) => [key, input.value.trim()]));
    const wanted = (latest = { ...values, set: values.set.split("\n").map((line) => line.trim()) });
    setAddress(runPath(name, "branch"), wanted);
    const marks = { kept: keptMarks(run), events: [...bestEvent(heldOut), ...branchEvents(run)] };
    fill(curve, chart(series, { height: 200, chosen: kept.find((step) => String(step) === wanted.step), onPick, ...marks }));
    const answer = await get(runPath(name, "branch-command"), wanted, signal).catch((error) => ({ error }));
    if (wanted !== latest) return;
    if (answer.needs_config) config.hidden = false;
    fill(result, answer.error ? h("p.notice.bad", answer.error.message) : command(answer.command));
  };
  const onPick = (point) => {
    inputs.step.value = kept.findLast((step) => step <= point.step) ?? kept[0];
    change();
  };
  await change();
  return h("div.stack", runHeading(run, "Branch"),
    card(["Reward", h("span.muted", "Click to choose a kept step"), legend(series, keptKey(run))], curve),
    card(["A new run from a kept step", h("span.muted", "It takes over the optimizer and the place in the data. This run stays as it is.")],
      h("form.stack", { oninput: change, onsubmit: (event) => event.preventDefault() },
        h("div.row", field("Step", inputs.step), field("Name of the new run", inputs.name), config),
        field("Settings to change, one key=value on each line", inputs.set),
        result)),
    family(run));
}
