"""A policy version as a Hugging Face model or PEFT adapter folder."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path

from rollbook.config import Config
from rollbook.config.extension import extension_of
from rollbook.export import writing
from rollbook.export.card import model_card
from rollbook.preflight.start_model import (
    fingerprints,
    open_start_run,
    recorded_model,
    start_model_folder,
)
from rollbook_core.errors import ConfigError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_storage.runs.retention import refuse_if_pruned
from rollbook_storage.store import Run, Store
from rollbook_storage.weights import registry, versions

_FROM_BASE = (
    "*token*",
    "vocab*",
    "merges.txt",
    "*.model",
    "chat_template*",
    "generation_config.json",
    "*processor_config.json",
)
_TOKENIZER = {
    "vocabulary": "another tokenizer",
    "model.chat": "other special tokens or another chat template",
}
_PARTS = {"model.architecture": "another config.json", **_TOKENIZER}
_MERGED = ("model.name", "model.architecture", "model.tensors")


def export_model(run: Run, out: Path, *, step: int | None = None, merge: bool = False) -> str:
    """Write a run's weights with a tokenizer and a model card, and return what they are."""
    with versions.held_version(run, step) as version:
        refuse_if_pruned(run, "weights", consequence="there is no model to take from it")
        return _export(run, version, out, merge)


def exported_run(config: Config, store: Store, key: str, model_name: str) -> Path:
    """Copy another run's weights here once, so that this run no longer depends on it."""
    folder = start_model_folder(config.run.folder, config.run.name, model_name)
    if not folder.is_dir():
        with open_start_run(model_name, store, key) as (other, step):
            export_model(other, folder, step=step, merge=True)
    return folder


def _export(run: Run, version: versions.Version, out: Path, merge: bool) -> str:
    if version.files is None:
        raise ConfigError(f"Run {run.name} has no trained weights at step {version.step}.")
    base = recorded_model(run)
    # A checkpoint has the float32 masters, where the published copy may be bfloat16.
    files = versions.masters_in(version.checkpoint) or version.files
    kind = "adapter" if version.kind == "lora" and not merge else "model"
    extension = extension_of(run.row().config["model"])
    if extension and version.kind != "lora":  # which leaves the model itself frozen
        kind = extension.weights
        if merge:
            raise ConfigError(
                f"Run {run.name} trained only a {kind}, so it has no model to merge. Export it as "
                f"it is. {extension.card_usage}"
            )
    _refuse_changed_base(run, base, _TOKENIZER)
    if version.kind == "lora" and merge:
        _refuse_changed_base(run, base, _MERGED, ", or export the adapter without --merge")
    with writing(out) as folder, versions.scratch_folder(run) as fetched:
        registry.receive(run.blobs, files, fetched)
        if version.kind == "lora" and merge:
            _merge(run, base, fetched, folder)
            for added in filter(Path.is_dir, fetched.iterdir()):  # an extension's weights
                shutil.copytree(added, folder / added.name, copy_function=shutil.copyfile)
        elif any(fetched.glob("shards-*")):
            _join_shards(run, base, fetched, folder)
        else:
            shutil.copytree(fetched, folder, copy_function=shutil.copyfile)
            folder.chmod(0o755)
        for pattern in _FROM_BASE:
            for file in model_folder(base).glob(pattern):
                if file.is_file():
                    shutil.copyfile(file, folder / file.name)
        _write_image_sizes(run, base, folder)
        if kind == "adapter":
            _name_base(folder / "adapter_config.json", base)
        (folder / "README.md").write_text(model_card(run, version, base, kind), "utf-8")
    return f"the {kind} of step {version.step}"


def _refuse_changed_base(
    run: Run, base: ModelSettings, parts: Collection[str], way_out: str = ""
) -> None:
    """Every export takes its tokenizer from the base, and some take weights from it too."""
    identity, now = run.row().identity, fingerprints(model_folder(base), "model.tensors" in parts)
    for key in parts:
        if identity.get(key, now[key]) != now[key]:
            raise ConfigError(
                f"The base model {base.name} has changed since run {run.name} trained on it: it "
                f"has {_PARTS.get(key, 'other weights')}. Put the original back{way_out}."
            )


def _join_shards(run: Run, base: ModelSettings, shards: Path, out: Path) -> None:
    """Write the learner's shards with the names of the base model's files."""
    from rollbook_core.models.causal_lm import load_config
    from rollbook_core.weights.model_files import ModelFiles
    from rollbook_core.weights.shards import ShardFiles

    original = model_folder(base)
    if base.trust_remote_code:
        for file in original.glob("*.py"):
            if not (shards / file.name).exists():  # a fetched file may be a link to its blob
                shutil.copyfile(file, shards / file.name)
    config = load_config(shards, base)
    files = ModelFiles(original, base, config.dtype, config)
    if files.left_out() or files.is_text_part:
        _refuse_changed_base(run, base, ["model.name"], ": its untrained parts are copied from it")
    files.save_trained(ShardFiles(shards), out)
    for file in shards.iterdir():
        if file.suffix != ".safetensors":
            shutil.copyfile(file, out / file.name)


def _merge(run: Run, base: ModelSettings, adapter: Path, out: Path) -> None:
    import torch

    from rollbook_core.models.lora import save_merged
    from rollbook_core.weights.model_files import ModelFiles

    files = ModelFiles(model_folder(base), base, torch.float32)
    if not files.is_text_part:
        save_merged(model_folder(base), base, adapter, out, torch.float32)
        return
    with versions.scratch_folder(run) as text_part:
        save_merged(model_folder(base), base, adapter, text_part, torch.float32)
        files.save_trained(ModelFiles(text_part, base, torch.float32), out)
    files.config.dtype = torch.float32
    files.config.save_pretrained(out)


def _write_image_sizes(run: Run, base: ModelSettings, folder: Path) -> None:
    """Have the exported processor show images at the size that the model was trained on."""
    limits = [run.row().identity.get(f"model.{key}") for key in ("min_pixels", "max_pixels")]
    if not any(limits) or (family := family_of(model_folder(base))) is None:
        return
    for file in folder.glob("*processor_config.json"):
        config = json.loads(file.read_bytes())
        images = (
            config if file.name == "preprocessor_config.json" else config.get("image_processor")
        )
        if images is not None:
            images["size"] = size = family.processor_size(*limits)
            if "max_pixels" in images:  # older Qwen checkpoints have these, which win over `size`
                images.update(min_pixels=size["shortest_edge"], max_pixels=size["longest_edge"])
            file.write_text(json.dumps(config, indent=2))


def _name_base(file: Path, base: ModelSettings) -> None:
    names = {"base_model_name_or_path": base.name, "inference_mode": True}
    file.write_text(json.dumps(json.loads(file.read_text()) | names, indent=2))
