"""Finding a model's files, without importing torch and without the network once cached."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook_core.errors import ModelError, first_line

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    *(_INDEX, "generation_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tekken.json", "tokenizer.model", "tiktoken.model"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_RELATIVE_IMPORT = re.compile(r"^\s*from +\.(?: +import +)?(\w+)", re.MULTILINE)
_DATA_FILE = re.compile(r"""["'](\w[\w.-]*\.(?:json|txt|model|tiktoken|jinja))["']""")
_DOWNLOADS_AT_ONCE = 8


def model_folder(model: "ModelSettings", *, weights: bool = True) -> Path:
    """Return the local folder of a model, downloading it, or all but its weights, if need be."""
    if is_local(model.name):
        if model.revision:
            raise ModelError(f"model.revision has no effect on a folder ({model.name}). Remove it.")
        folder = Path(model.name).expanduser().resolve()
    else:
        folder = _cached(model) or _download(model, weights)
    if problem := _what_is_missing(folder, weights):
        raise ModelError(f"model.name: {model.name} is not a model: {problem}.")
    return folder


def adapter_folder(name: str) -> Path:
    """Return the local folder of a PEFT adapter, downloading it if it is not in the cache."""
    folder = Path(name).expanduser().resolve() if is_local(name) else _adapter_from_hub(name)
    if (folder / "adapter_model.bin").is_file() and not (folder / ADAPTER_WEIGHTS).is_file():
        raise ModelError(
            f"model.adapter: the weights of {name} are only in a pickle, adapter_model.bin. "
            f"Load it with PEFT and call save_pretrained, which writes {ADAPTER_WEIGHTS}."
        )
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / file).is_file():
            raise ModelError(f"model.adapter: {name} is not a PEFT adapter: it has no {file}.")
    return folder


def _adapter_from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    from rollbook_core.models.settings import ModelSettings

    try:
        if isinstance(cached := try_to_load_from_cache(name, ADAPTER_WEIGHTS), str):
            return Path(cached).parent
        folder = Path(hf_hub_download(name, ADAPTER_CONFIG)).parent
        for file in ("tokenizer_config.json", "chat_template.jinja", ADAPTER_WEIGHTS):
            _fetch(ModelSettings(name=name), folder, file)
    except Exception as error:  # the hub client raises from three unrelated families
        raise ModelError(
            f"model.adapter: {name} is not a folder here, and the Hugging Face hub did not "
            f"provide it ({first_line(error.__cause__ or error)})."
        ) from error
    return folder


def refuse_quantised(model: "ModelSettings") -> None:
    """Rounded weights cannot follow an update. This downloads nothing but config.json."""
    from huggingface_hub import hf_hub_download

    config: object = None
    with suppress(Exception):  # `model_folder` says what is wrong with the name or the file
        if is_local(model.name):
            file = Path(model.name).expanduser() / "config.json"
        else:
            folder = _cached(model)
            file = (
                folder / "config.json"
                if folder
                else Path(hf_hub_download(model.name, "config.json", revision=model.revision))
            )
        config = json.loads(file.read_bytes()).get("quantization_config")
    if isinstance(config, dict):
        raise ModelError(
            f"model.name: {model.name} is quantised ({config.get('quant_method')}), and Rollbook "
            "trains only plain weights. Name a bfloat16 release of it, or make one as "
            "docs/reference/models.md shows."
        )


def is_saved_in_bfloat16(folder: Path) -> bool:
    """Whether its files hold no other kind of float, whatever its config says."""
    from safetensors import SafetensorError, safe_open

    kinds: set[str] = set()
    try:
        for name in _weight_files(folder):
            with safe_open(folder / name, "numpy") as file:
                kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError):  # loading it says what is wrong
        return False
    return {kind for kind in kinds if "F" in kind} == {"BF16"}


class ReadFiles:
    """The files that a model goes on reading its weights from. None may be rewritten."""

    def __init__(self, folder: Path) -> None:
        files = (folder / name for name in _weight_files(folder))
        self._as_loaded = {file: file.stat() for file in files if file.exists()}

    def check(self) -> None:
        for file, then in self._as_loaded.items():
            with suppress(OSError):  # a file that was deleted keeps its content while it is mapped
                now = file.stat()
                if now.st_ino == then.st_ino and now.st_mtime_ns != then.st_mtime_ns:
                    raise ModelError(
                        f"{file} was changed while the run was reading its weights from it. "
                        "Put the original back, and run the same command again."
                    )


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists() or name.startswith((".", "/", "~"))


def _cached(model: "ModelSettings") -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    except ValueError as error:
        raise ModelError(f"model.name: {model.name!r} is neither a folder nor a hub id.") from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # The cache also remembers that a file does not exist.
    tokenizer = try_to_load_from_cache(model.name, "tokenizer_config.json", revision=folder.name)
    return folder if tokenizer is not None and not _what_is_missing(folder) else None


def _download(model: "ModelSettings", weights: bool) -> Path:
    """Ask for each file by name, as Transformers does: a mirror may be unable to list them."""
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(hf_hub_download(model.name, "config.json", revision=model.revision)).parent
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
            asked = {"config.json"}
            names = set(_SMALL_FILES)
            while names:
                list(threads.map(partial(_fetch, model, folder), names))
                asked |= names
                names = _named_by_own_code(folder) - asked
            # Last, so that an interrupted download never passes for a cached model.
            list(
                threads.map(
                    partial(_fetch, model, folder), _weight_files(folder) if weights else ()
                )
            )
    except Exception as error:  # the hub client raises from three unrelated families
        cause = first_line(error.__cause__ or error)
        raise ModelError(
            f"model.name: {model.name} is not a folder here, and the Hugging Face hub did not "
            f"provide it ({cause}). Check the spelling; a private model needs HF_TOKEN, and an "
            "adapter belongs in model.adapter."
        ) from error
    return folder


def _fetch(model: "ModelSettings", folder: Path, name: str) -> None:
    """Download a file, unless the hub says that there is none. Any other failure is raised."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        file = hf_hub_download(model.name, name, revision=model.revision)
    except (EntryNotFoundError, HfHubHTTPError) as error:
        # Without the hub's own headers, the client takes a 404 for being offline.
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if not (isinstance(answer, HfHubHTTPError) and answer.response.status_code == 404):
            raise
    else:
        if Path(file) != folder / name:
            raise ModelError("it changed during the download; try again")


def _named_by_own_code(folder: Path) -> set[str]:
    """Return the modules that a model's configs name, and what those import or read."""
    names = set()
    for config in folder.glob("*config.json"):
        classes = json.dumps(json.loads(config.read_bytes()).get("auto_map"))
        names |= {f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', classes)}
    for file in folder.glob("*.py"):
        code = file.read_text(errors="replace")
        names |= {f"{module}.py" for module in _RELATIVE_IMPORT.findall(code)}
        names |= set(_DATA_FILE.findall(code))
    return names


def _weight_files(folder: Path) -> list[str]:
    if not (index := folder / _INDEX).exists():
        return ["model.safetensors"]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _what_is_missing(folder: Path, weights: bool = True) -> str | None:
    if not folder.is_dir():
        return "there is no such folder"
    if not (folder / "config.json").is_file():
        if (folder / ADAPTER_CONFIG).is_file():
            return "it is an adapter, and a whole model is needed here (rollbook export --merge)"
        return "it has no config.json"
    try:
        for file in (folder / "config.json", folder / "generation_config.json"):
            if file.exists():
                json.loads(file.read_bytes())
        shards = _weight_files(folder) if weights else []
    except (ValueError, KeyError) as error:
        return (
            f"its config, generation config or weight index is not valid JSON ({first_line(error)})"
        )
    absent = [name for name in shards if not (folder / name).is_file()]
    if not any(any(folder.glob(pattern)) for pattern in ("token*", "vocab*", "*.model")):
        absent.append("tokenizer files")
    return f"it has no {absent[0]}" if absent else None
