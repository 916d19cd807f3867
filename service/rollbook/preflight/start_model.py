"""The model that a run starts from: a hub id, a folder, or another run's result."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from rollbook.config import Config
from rollbook.config.schema import RUN_PREFIX
from rollbook.runs import open_other_run
from rollbook_core.errors import ConfigError, ModelError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import WINDOW_OPTIONS, ModelSettings
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queues.held_out import TrainedTasks, trained_tasks
from rollbook_storage.store import Run, Store

_SAMPLE_BYTES = 1 << 20
_NOT_ARCHITECTURE = ("_name_or_path", "transformers_version", "use_cache")


def pinned(model: ModelSettings) -> ModelSettings:
    """Name the model so that every worker, now and later, loads the same files."""
    folder = model_folder(model)
    is_local = Path(model.name).expanduser().exists()
    return model.model_copy(update={"name": str(folder)} if is_local else {"revision": folder.name})


def pinned_frozen_models(config: Config, model: ModelSettings) -> dict[str, ModelSettings]:
    """Return the models that the algorithm scores by, by the key that names each."""
    start = start_of(model)
    began_with = model if model.adapter else start
    return {
        key: began_with if name is None else pinned_like(start, f"objective.{key}", name, start)
        for key, name in config.objective.algorithm.frozen_models().items()
    }


def start_of(model: ModelSettings) -> ModelSettings:
    """Return the settings that load the model as named, with nothing to train."""
    same = {"name", "revision", "trust_remote_code", "torch_dtype", "feature_cache_gib"}
    return ModelSettings(**model.model_dump(include={*same, *WINDOW_OPTIONS}))


def pinned_like(like: ModelSettings, key: str, name: str, policy: ModelSettings) -> ModelSettings:
    """Pin the model that `key` names. It must have the policy's vocabulary."""
    with _named_by(key):
        other = pinned(like.model_copy(update={"name": name, "revision": None}))
    check_vocabulary(other, key, name, policy)
    return other


def check_vocabulary(other: ModelSettings, key: str, name: str, policy: ModelSettings) -> None:
    own = model_folder(policy, weights=False)
    with _named_by(key):
        theirs = model_folder(other, weights=False)
    if vocabulary_fingerprint(theirs) != vocabulary_fingerprint(own):
        raise ConfigError(f"{key}: {name} has another tokenizer than the policy.")


@contextmanager
def _named_by(key: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(str(error).replace("model.name", key)) from error


def start_model_folder(run_dir: Path, run_name: str, model_name: str) -> Path:
    """Return where a run that starts from another run's result keeps those weights."""
    which = hashlib.sha256(f"{run_name}/{model_name}".encode()).hexdigest()[:12]
    return run_dir / "start-model" / which


def run_and_step(model_name: str) -> tuple[str, int | None]:
    """Split `run:NAME` or `run:NAME@STEP`."""
    name = model_name.removeprefix(RUN_PREFIX)
    found = re.fullmatch(r"(.+)@(\d{1,9})", name)
    return (found[1], int(found[2])) if found else (name, None)


@contextmanager
def open_start_run(
    model_name: str, own: Store, key: str = "model.name"
) -> Iterator[tuple[Run, int | None]]:
    """Open the run that `run:NAME` or `run:NAME@STEP` names as a model, and yield that step."""
    name, step = run_and_step(model_name)
    with open_other_run(key, name, own) as other:
        yield other, step


def trained_start_model(model_name: str, own: Store) -> TrainedTasks | None:
    """Return the tasks that trained a model, if it is the result of a run that is still there."""
    if model_name.startswith(RUN_PREFIX):
        with suppress(ConfigError), open_start_run(model_name, own) as (other, step):
            return trained_tasks(other, step)
    return None


def recorded_model(run: Run) -> ModelSettings:
    row = run.row()
    if not row.config:
        raise ConfigError(f"Run {run.name} has not started.")
    copy = start_model_folder(run.store.run_dir, run.name, row.config["model"]["name"])
    return ModelSettings(
        name=str(copy) if copy.is_dir() else row.identity["model.source"],
        revision=row.identity["model.revision"],
        **{key: row.config["model"][key] for key in ("trust_remote_code", *WINDOW_OPTIONS)},
    ).with_text_part(trains_text_part(row.identity))


def trains_text_part(identity: JsonObject) -> bool:
    """Whether a stored run has only the text part of a model that a new run would load whole.

    Runs that do not record this loaded Qwen3.5 without its vision tower, under other names.
    """
    is_text = bool(identity) and identity.get("family") is None
    return bool(identity.get("model.text_part", is_text))


def fingerprints(folder: Path, is_adapted: bool) -> dict[str, str]:
    """Return what a run's identity holds of the model in this folder."""
    found = {
        "model.name": weights_fingerprint(folder),
        "model.chat": _chat_fingerprint(folder),
        "model.architecture": _architecture_fingerprint(folder),
        "vocabulary": vocabulary_fingerprint(folder),
    }
    if is_adapted:  # an adapter depends on every weight of its base
        with ThreadPoolExecutor() as threads:
            checksums = threads.map(_checksum, sorted(folder.glob("*.safetensors")))
        found["model.tensors"] = "".join(f"{each:08x}" for each in checksums)
    return found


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


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while piece := stream.read(_SAMPLE_BYTES):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _chat_fingerprint(folder: Path) -> str:
    """Cover the special tokens and the chat template."""
    added = _read(folder / "tokenizer.json").get("added_tokens", ())
    tokens = [(each["id"], each["content"]) for each in added]
    return hashlib.sha256(json.dumps([tokens, chat_template_in(folder)]).encode()).hexdigest()


def chat_template_in(folder: Path) -> str | list[JsonObject] | None:
    """Return the chat template, or several by name, in whichever file that is kept."""
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text("utf-8")
    both = _read(folder / "tokenizer_config.json") | _read(folder / "chat_template.json")
    return both.get("chat_template")


def _read(file: Path) -> JsonObject:
    return json.loads(file.read_bytes()) if file.exists() else {}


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
