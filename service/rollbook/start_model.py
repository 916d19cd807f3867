"""The model that a run starts from: a hub id, a folder, or another run's result."""

import hashlib
import json
from pathlib import Path

from rollbook_core.errors import ConfigError
from rollbook_core.hub import model_folder
from rollbook_core.settings import WINDOW_OPTIONS, ModelSettings
from rollbook_storage.store import Run

_SAMPLE_BYTES, _TENSOR_BYTES = 1 << 20, 1 << 14
_NOT_ARCHITECTURE = ("_name_or_path", "transformers_version", "use_cache")


def pinned(model: ModelSettings) -> ModelSettings:
    """Name the model so that every worker, now and later, loads the same files."""
    folder = model_folder(model)
    is_local = Path(model.name).expanduser().exists()
    return model.model_copy(update={"name": str(folder)} if is_local else {"revision": folder.name})


def own_copy(run_dir: Path, run_name: str, model_name: str) -> Path:
    """Return where a run that starts from another run's result keeps those weights."""
    which = hashlib.sha256(f"{run_name}/{model_name}".encode()).hexdigest()[:12]
    return run_dir / "start-model" / which


def recorded_model(run: Run) -> ModelSettings:
    row = run.row()
    if not row.config:
        raise ConfigError(f"Run {run.name} has not started.")
    copy = own_copy(run.store.run_dir, run.name, row.config["model"]["name"])
    return ModelSettings(
        name=str(copy) if copy.is_dir() else row.identity["model.source"],
        revision=row.identity["model.revision"],
        **{key: row.config["model"][key] for key in ("trust_remote_code", *WINDOW_OPTIONS)},
    )


def fingerprints(folder: Path) -> dict[str, str]:
    """Return what a run's identity holds of the model in this folder."""
    return {
        "model.name": weights_fingerprint(folder),
        "model.tensors": _tensors_fingerprint(folder),
        "model.architecture": _architecture_fingerprint(folder),
        "vocabulary": vocabulary_fingerprint(folder),
    }


def weights_fingerprint(folder: Path) -> str:
    """Tell models apart wherever they are kept, without reading gigabytes."""
    digest = hashlib.sha256()
    for file in sorted(folder.glob("*.safetensors")):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for eighth in range(9):
                stream.seek(max(0, size - _SAMPLE_BYTES) * eighth // 8)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _tensors_fingerprint(folder: Path) -> str:
    """Like `weights_fingerprint`, but with a piece of every tensor, so a change to one shows."""
    digest = hashlib.sha256()
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            data = stream.tell()
            for name in sorted(header.keys() - {"__metadata__"}):
                start, end = header[name]["data_offsets"]
                for offset in (start, (start + end) // 2, max(start, end - _TENSOR_BYTES)):
                    stream.seek(data + offset)
                    digest.update(stream.read(min(_TENSOR_BYTES, end - offset)))
    return digest.hexdigest()


def _architecture_fingerprint(folder: Path) -> str:
    config = json.loads((folder / "config.json").read_bytes())
    kept = {key: value for key, value in config.items() if key not in _NOT_ARCHITECTURE}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()


def vocabulary_fingerprint(folder: Path) -> str:
    """Equal for models to which the same ids mean the same text."""
    file = folder / "tokenizer.json"
    try:
        content = json.dumps(
            json.loads(file.read_bytes())["model"]["vocab"], sort_keys=True
        ).encode()
    except (OSError, ValueError, KeyError):
        others = sorted(
            [*folder.glob("vocab*"), *folder.glob("*.model"), *folder.glob("*.tiktoken")]
        )
        content = b"".join(other.read_bytes() for other in others)
    return hashlib.sha256(content).hexdigest()
