"""The model card that goes with exported weights. It names only what trained them."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from rollbook.config.effects import StoredConfig, training_settings, without_folders
from rollbook.config.extension import EXTENSIONS, extension_of
from rollbook.output.evaluations import caveat, what_passes
from rollbook.output.terminal import number
from rollbook_core.data.settings import EVAL_SET
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.redaction import without_keys
from rollbook_storage.queries import curves, reports
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.queues.evals import curve_of
from rollbook_storage.queues.held_out import count_trained_on
from rollbook_storage.runs import branches, configs
from rollbook_storage.runs.configs import ConfigSpan
from rollbook_storage.store import Run
from rollbook_storage.weights.best import best_version
from rollbook_storage.weights.versions import Version

_OPENINGS = {"model": "A fine-tune of", "adapter": "A LoRA adapter for"} | {
    extension.weights: extension.card_opening for extension in EXTENSIONS
}


def model_card(run: Run, version: Version, base: ModelSettings, kind: str) -> str:
    row, stretches = run.row(), configs.config_spans(run, version.step)
    config = stretches[-1].config if stretches else row.config
    loss = Path(config["objective"]["loss"]).name
    on_hub = not Path(base.name).is_absolute()
    start = base.name if on_hub else Path(config["model"]["name"]).name
    adapter = config["model"].get("adapter")
    origin = f" from the adapter `{without_folders(adapter.rstrip('/'))}`" if adapter else ""
    has_vision = row.identity["family"] is not None or _has_no_causal_lm(base)
    header = {
        "library_name": {"adapter": "peft", "model": "transformers"}.get(kind, "rollbook"),
        "pipeline_tag": "image-text-to-text" if has_vision else "text-generation",
        "tags": ["rollbook", loss.lower()],
    }
    if on_hub:
        header["base_model"] = base.name
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {run.name}",
        f"{_OPENINGS[kind]} `{start}`, trained with Rollbook{origin} for {version.step} steps, "
        f"most recently with {loss}. The base model's licence applies.",
        *_lineage(earlier := branches.ancestors(run)),
        *_usage(config, kind, has_vision),
        "## Held-out reward",
        *_held_out(run, version.step),
        "## Settings",
        *_settings(stretches),
    ]
    inherited = [pair for each in earlier for pair in each.added]
    for step, added in (*inherited, *configs.count_added(run, version.step).items()):
        sections.append(f"It was also trained on {added} tasks that were added after step {step}.")
    if posted := configs.count_posted(run, version.step) + sum(each.posted for each in earlier):
        sections.append(f"It was also trained on {posted} tasks that were posted to the run.")
    return "\n\n".join(sections) + "\n"


def _lineage(ancestors: list[branches.Ancestor]) -> Iterator[str]:
    first = 1
    for each in ancestors:
        if each.step >= first:
            steps = (
                f"Step {first} was" if first == each.step else f"Steps {first} to {each.step} were"
            )
            yield f"{steps} taken by the run `{each.run}`, and a branch went on from there."
        first = each.step + 1


def _has_no_causal_lm(base: ModelSettings) -> bool:
    """As with Mistral 3, which Transformers loads only with its vision tower."""
    config = json.loads((model_folder(base) / "config.json").read_bytes())
    if "text_config" not in config:
        return False
    from rollbook_core.models.causal_lm import model_class

    return model_class(config["model_type"], text_part=True).__name__ != "AutoModelForCausalLM"


def _usage(config: StoredConfig, kind: str, has_vision: bool) -> Iterator[str]:
    # Transformers loads an adapter's base model too, and PEFT has no such class for images.
    if has_vision:
        package, loader = "transformers", "AutoModelForImageTextToText"
    elif kind == "adapter":
        package, loader = "peft", "AutoPeftModelForCausalLM"
    else:
        package, loader = "transformers", "AutoModelForCausalLM"
    if kind in ("model", "adapter"):
        yield (
            f"```python\nfrom {package} import {loader}\n\n"
            f'model = {loader}.from_pretrained("PATH_TO_THIS_FOLDER")\n```'
        )
    if extension := extension_of(config["model"]):
        yield extension.card_usage


def _held_out(run: Run, step: int) -> Iterator[str]:
    evaluations = [line for line in reports.evals(run) if line["step"] <= step]
    by_set = curves.comparable_curves(run, evaluations)
    if not (held_out := curve_of(run)) or not any(curve.points for curve in by_set.values()):
        yield "These weights were not scored on held-out tasks."
        return
    if (best := best_version(run)) and best.step == step:
        yield (
            f"Step {step} has the best held-out reward of the run's kept steps. Choosing by that "
            f"reward makes it an optimistic estimate. {caveat(run, best)}"
        ).rstrip()
    for name, lines in curves.by_set(evaluations).items():
        if name != EVAL_SET:
            yield f"### {name}"
        yield from _one_set(run, by_set[name], lines, step)
        # Runs of earlier releases may have trained on their held-out tasks.
        if seen := count_trained_on(run, run.row().config, held_out[0][name]):
            yield f"{seen} of these tasks were also trained on."


def _one_set(run: Run, curve: curves.Curve, lines: list[RowDict], step: int) -> Iterator[str]:
    data = " ".join(map(without_folders, lines[0]["source"].split(" ")))
    rows = [f"| {p.step} | {number(p.reward)} | {curve.tasks} | {data} |" for p in curve.points]
    yield "\n".join(["| Step | Mean reward | Tasks | Data |", "|---|---|---|---|", *rows])
    yield f"Every row has the same tasks and rewards, and these settings: `{lines[0]['settings']}`."
    if lines[-1]["step"] == step:
        metrics = curves.metrics_of(run, lines[-1]["eval_id"])
        figures = [
            f"`{name}` {number(each.value)} ± {number(each.stderr)}"
            for name, each in metrics.items()
            if name.startswith("pass@")
        ]
        if len(figures) > 1:
            yield f"These weights have {', '.join(figures)}, where {what_passes(run, metrics)}."


def _settings(stretches: list[ConfigSpan]) -> Iterator[str]:
    distinct: list[ConfigSpan] = []
    for stretch in map(_as_published, stretches):
        if distinct and distinct[-1].config == stretch.config:
            stretch = replace(stretch, first_step=distinct.pop().first_step)
        distinct.append(stretch)
    before: StoredConfig = {}
    for stretch in distinct:
        first, last = stretch.first_step, stretch.last_step
        steps = f"Step {first}" if first == last else f"Steps {first} to {last}"
        if stretch.reward_versions is None:
            yield f"{steps}, for which only the settings of the run's last start were stored:"
        else:
            yield f"{steps} changed these:" if before else f"{steps}:"
        yield f"````yaml\n{yaml.safe_dump(_changed(before, stretch.config), sort_keys=False)}````"
        before = stretch.config
    if len({str(stretch.config["sampler"]) for stretch in distinct}) > 1:
        yield "Up to `max_staleness` steps after a change may have used rollouts from before it."


def _as_published(stretch: ConfigSpan) -> ConfigSpan:
    versions = stretch.reward_versions or {}
    rewards = [
        reward | {"version": versions.get(reward["label"] or reward["name"], reward["version"])}
        for reward in stretch.config["rewards"]
    ]
    settings = training_settings(stretch.config | {"rewards": rewards})
    if contents := stretch.config.get("versions"):
        settings["versions"] = contents
    return replace(stretch, config=without_keys(settings))


def _changed(before: object, after: object) -> object:
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return after
    differing = (key for key in after | before if before.get(key) != after.get(key))
    return {key: _changed(before.get(key), after.get(key)) for key in differing}
