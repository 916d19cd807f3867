"""Finding a model's files, without importing torch and without the network once cached."""

import json
from pathlib import Path

from rollbook_core.errors import ModelError, first_line
from rollbook_core.settings import ModelSettings

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def model_folder(model: ModelSettings) -> Path:
    """Return the local folder of a model, downloading it if it is not in the cache."""
    path = Path(model.name).expanduser()
    if path.exists() or model.name.startswith((".", "/", "~")):
        if model.revision:
            raise ModelError(f"model.revision has no effect on a folder ({model.name}). Remove it.")
        folder = path.resolve()
    else:
        folder = _cached(model) or _download(model)
    if problem := _what_is_missing(folder):
        raise ModelError(f"model.name: {model.name} is not a model: {problem}.")
    return folder


def _cached(model: ModelSettings) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    except ValueError as error:
        raise ModelError(f"model.name: {model.name!r} is neither a folder nor a hub id.") from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    return folder if has_tokenizer and not _what_is_missing(folder) else None


def _download(model: ModelSettings) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            model.name, revision=model.revision, allow_patterns=_FILES, ignore_patterns=["*/*"]
        )
    except Exception as error:  # the hub client raises from three unrelated families
        raise ModelError(
            f"model.name: {model.name} is not a folder here, and the Hugging Face hub did not "
            f"provide it ({first_line(error)}). Check the spelling; a private model needs HF_TOKEN."
        ) from error
    return Path(folder)


def _what_is_missing(folder: Path) -> str | None:
    if not folder.is_dir():
        return "there is no such folder"
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            return "it is an adapter; merge it into its base model (rollbook export --merge)"
        return "it has no config.json"
    index = folder / "model.safetensors.index.json"
    try:
        for file in filter(
            Path.exists, (folder / "config.json", folder / "generation_config.json")
        ):
            json.loads(file.read_bytes())
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else None
    except (ValueError, KeyError) as error:
        return (
            f"its config, generation config or weight index is not valid JSON ({first_line(error)})"
        )
    absent = [name for name in shards or ["model.safetensors"] if not (folder / name).is_file()]
    if not any(any(folder.glob(pattern)) for pattern in ("token*", "vocab*", "*.model")):
        absent.append("tokenizer files")
    return f"it has no {absent[0]}" if absent else None
