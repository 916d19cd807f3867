"""The model that a run starts from: a hub id, a folder, or another run's result."""

import hashlib
import json
from pathlib import Path

from rollbook_core.errors import ConfigError
from rollbook_core.hub import model_folder
from rollbook_core.settings import WINDOW_OPTIONS, ModelSettings
from rollbook_storage.store import Run

_SAMPLE_BYTES = 1 << 20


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
