"""The model card that goes with exported weights."""

from pathlib import Path
from typing import Any

import yaml

from rollbook.text import number
from rollbook_core.settings import ModelSettings
from rollbook_storage import reports
from rollbook_storage.store import Run
from rollbook_storage.versions import Version

_KINDS = {
    "model": "A fine-tune of",
    "adapter": "A LoRA adapter for",
    "predictor": "A predictor of the image tokens to keep (GlimpsePrune) for",
}


def model_card(run: Run, version: Version, base: ModelSettings, kind: str) -> str:
    config, is_adapter = run.row().config, kind == "adapter"
    loss = config["objective"]["loss"]
    on_hub = not Path(base.name).is_absolute()
    start = base.name if on_hub else Path(config["model"]["name"]).name
    sees = run.row().identity["family"] is not None
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if sees else "text-generation",
        "tags": ["rollbook", Path(loss).name.lower()],
    } | ({"base_model": base.name} if on_hub else {})
    # Transformers loads an adapter's base model too, and PEFT has no such class for images.
    loader = ("transformers", "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM")
    if is_adapter and not sees:
        loader = ("peft", "AutoPeftModelForCausalLM")
    usage = [
        f"```python\nfrom {loader[0]} import {loader[1]}\n\n"
        f'model = {loader[1]}.from_pretrained("PATH_TO_THIS_FOLDER")\n```'
    ]
    if kind == "predictor":
        usage, header["library_name"] = [], "rollbook"
    if config["model"].get("glimpse"):
        usage.append(
            "To prune visual tokens, give Rollbook this folder as `model.glimpse.load_new_modules`."
        )
    evals = [
        f"| {line['step']} | {number(line['reward'])} | {line['tasks']} "
        f"| {Path(line['source']).name} |"
        for line in reports.evals(run)
        if line["step"] <= version.step
    ]
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {run.name}",
        f"{_KINDS[kind]} "
        f"`{start}`, trained with Rollbook for "
        f"{version.step} steps, most recently with {Path(loss).name}. "
        "The base model's licence applies.",
        *usage,
        "## Held-out reward",
        "\n".join(["| Step | Mean reward | Tasks | Data |", "|---|---|---|---|", *evals])
        if evals
        else "The run had no held-out tasks.",
        "## Settings",
        f"````yaml\n{yaml.safe_dump(_shareable(config), sort_keys=False)}````",
    ]
    return "\n\n".join(sections) + "\n"


def _shareable(value: Any, key: str = "") -> Any:
    """Leave out addresses and folders: a card gets published."""
    if isinstance(value, dict):
        return {
            name: _shareable(item, name)
            for name, item in value.items()
            if item not in (None, [], {}) and name not in ("store", "dir") and "url" not in name
        }
    if isinstance(value, list):
        return [_shareable(item, key) for item in value]
    is_path = isinstance(value, str) and value.removeprefix("run:").startswith(("/", "~", "../"))
    return Path(value).name if is_path and key != "system_prompt" else value
