"""A policy version as a Hugging Face model or PEFT adapter folder."""

import json
import shutil
from pathlib import Path

from rollbook.config.extension import extension_of
from rollbook.export import writing
from rollbook.export.card import model_card
from rollbook.preflight.start_model import fingerprints, recorded_model
from rollbook_core.errors import ConfigError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_storage.runs.retention import refuse_if_pruned
from rollbook_storage.store import Run
from rollbook_storage.weights import transport, versions

_FROM_BASE = (
    "*token*",
    "vocab*",
    "merges.txt",
    "*.model",
    "chat_template*",
    "generation_config.json",
    "*processor_config.json",
)
_IN_CHECKPOINT = "weights/"
_TOKENIZER = {
    "vocabulary": "another tokenizer",
    "model.chat": "other special tokens or another chat template",
}
_PARTS = {"model.architecture": "another config.json", **_TOKENIZER}


def export_model(run: Run, out: Path, *, step: int | None = None, merge: bool = False) -> str:
    """Write a run's weights with a tokenizer and a model card, and return what they are."""
    with versions.held_version(run, step) as version:
        refuse_if_pruned(run, "weights", consequence="there is no model to take from it")
        return _export(run, version, out, merge)


def _export(run: Run, version: versions.Version, out: Path, merge: bool) -> str:
    if version.files is None:
        raise ConfigError(f"Run {run.name} has no trained weights at step {version.step}.")
    base = recorded_model(run)
    # A checkpoint has the float32 masters, where the published copy may be bfloat16.
    masters = {
        name.removeprefix(_IN_CHECKPOINT): digest
        for name, digest in (version.checkpoint or {}).items()
        if name.startswith(_IN_CHECKPOINT)
    }
    kind = "adapter" if version.kind == "lora" and not merge else "model"
    extension = extension_of(run.row().config["model"])
    if extension and version.kind != "lora":  # which leaves the model itself frozen
        kind = extension.weights
        if merge:
            raise ConfigError(
                f"Run {run.name} trained only a {kind}, so it has no model to merge. Export it as "
                f"it is. {extension.card_usage}"
            )
    _refuse_changed_base(run, base, merges=version.kind == "lora" and merge)
    with writing(out) as folder, versions.scratch_folder(run) as fetched:
        if masters:
            run.blobs.get_folder(masters, fetched)
        else:
            transport.receive(run.blobs, version.files, fetched)
        if version.kind == "lora" and merge:
            _merge(base, fetched, folder)
            for added in filter(Path.is_dir, fetched.iterdir()):  # an extension's weights
                shutil.copytree(added, folder / added.name, copy_function=shutil.copyfile)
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


def _refuse_changed_base(run: Run, base: ModelSettings, *, merges: bool) -> None:
    """Every export takes its tokenizer from the base, and a merge its weights and config too."""
    identity, now = run.row().identity, fingerprints(model_folder(base), merges)
    for key in now if merges else _TOKENIZER:
        if identity.get(key, now[key]) != now[key]:
            way_out = "" if key in _TOKENIZER else ", or export the adapter without --merge"
            raise ConfigError(
                f"The base model {base.name} has changed since run {run.name} trained on it: it "
                f"has {_PARTS.get(key, 'other weights')}. Put the original back{way_out}."
            )


def _merge(base: ModelSettings, adapter: Path, out: Path) -> None:
    import torch

    from rollbook_core.models.lora import save_merged

    save_merged(model_folder(base), base, adapter, out, torch.float32)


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
