"""Pinning a run's teachers, and refusing one to which the student's ids would mean other text."""

import asyncio
import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from rollbook.config import Config
from rollbook.config.schema import RUN_PREFIX
from rollbook.preflight.layout import model_config
from rollbook.preflight.start_model import (
    check_vocabulary,
    pinned_like,
    run_and_step,
    start_model_folder,
    start_of,
    weights_fingerprint,
)
from rollbook.runs import find_other_run
from rollbook_core.errors import ConfigError, UnreachableError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_name
from rollbook_core.net.chat_api.addresses import is_http_url
from rollbook_core.teaching import DEFAULT_TEACHER
from rollbook_core.types import Row, Span
from rollbook_rewarder.reward import version_of
from rollbook_sampler.teacher.settings import PinnedTeacher, is_url
from rollbook_storage.store import Store

_IDS_COMPARED = 256


def pinned_teachers(
    config: Config, student: ModelSettings, store: Store, features: Collection[str] = ()
) -> dict[str, PinnedTeacher]:
    """`features` are those of the training tasks."""
    if (teaching := config.teaching) is None:
        return {}
    found = {}
    for name, source in teaching.models.items():
        key = _key(name)
        if source and is_url(source):
            teacher = _from_server(config, student, key, source)
        else:
            teacher = _from_files(_model(config, student, store, key, source), student, key)
        if {"image", "video"} & set(features):
            _check_pictures(teacher, student, key)
        found[name] = replace(teacher, version=version_of(teacher.version, teaching.top_k))
    return found


def check_teachers(config: Config) -> None:
    """Refuse what can be told with no weights and no store of the run's own."""
    student = config.model
    if config.teaching is None or student.name.startswith(RUN_PREFIX):
        return
    for name, source in config.teaching.models.items():
        if source is None:
            continue
        key = _key(name)
        if is_url(source):
            _from_server(config, student, key, source)
        elif not source.startswith(RUN_PREFIX):
            check_vocabulary(named := ModelSettings(name=source), key, source, student)
            _check_added_tokens(named, student, key)
        elif not start_model_folder(config.run.folder, config.run.name, source).is_dir():
            with find_other_run(key, run_and_step(source)[0], config.store, config.run.folder):
                pass


def _key(name: str) -> str:
    return "objective.teacher_model" + ("" if name == DEFAULT_TEACHER else f".{name}")


def _model(
    config: Config, student: ModelSettings, store: Store, key: str, source: str | None
) -> ModelSettings:
    plain = {"routing_replay": False, "freeze_vision_modules": True, "fix_vit": False}
    if source is None:
        return (student if student.adapter else start_of(student)).model_copy(update=plain)
    if source.startswith(RUN_PREFIX):
        from rollbook.export.model import exported_run

        source = str(exported_run(config, store, key, source))
    own = ModelSettings(**student.model_dump(include={"name", "trust_remote_code", "torch_dtype"}))
    return pinned_like(own.model_copy(update=plain), key, source, student)


def _check_added_tokens(model: ModelSettings, student: ModelSettings, key: str) -> None:
    theirs, own = (_added_tokens(model_folder(each, weights=False)) for each in (model, student))
    for token_id, text in own.items():
        if theirs.get(token_id) != text:
            raise ConfigError(
                f"{key}: {model.name} has another tokenizer than the policy: its token {token_id} "
                f"is {theirs.get(token_id)!r}, and the policy's is {text!r}."
            )


def _from_files(model: ModelSettings, student: ModelSettings, key: str) -> PinnedTeacher:
    _check_added_tokens(model, student, key)
    folder, text_config = model_folder(model), model_config(model).get_text_config()
    return PinnedTeacher(
        model,
        weights_fingerprint(folder) + Path(model.adapter or "").name,
        getattr(text_config, "max_position_embeddings", None),
        text_config.vocab_size,
        sum(file.stat().st_size for file in folder.glob("*.safetensors")),
    )


def _from_server(config: Config, student: ModelSettings, key: str, url: str) -> PinnedTeacher:
    if not is_http_url(url):
        raise ConfigError(f"{key} is not a valid URL, such as http://127.0.0.1:8000/v1.")
    if "@" in (parts := urlsplit(url)).netloc or parts.query:
        raise ConfigError(f"{key} is stored with the run, so give its key as teacher.api_key.")
    with ThreadPoolExecutor(1) as thread:  # in a notebook, this one has a running loop
        return thread.submit(asyncio.run, _ask_server(config, student, key, url)).result()


async def _ask_server(config: Config, student: ModelSettings, key: str, url: str) -> PinnedTeacher:
    from rollbook_core.models.tokenizer import Tokenizer
    from rollbook_sampler.teacher.server import NoScoreError, TeacherServer

    folder, server = model_folder(student, weights=False), TeacherServer(url, config.teacher)
    tokenizer = Tokenizer(folder, trust_remote_code=student.trust_remote_code)
    added = list(_added_tokens(folder))
    # The end of a vocabulary may be padding.
    spread = np.linspace(0, 0.9 * tokenizer.vocabulary_size, _IDS_COMPARED, dtype=int)
    try:
        models = await server.models()
        server.model = server.model or next(iter(models))
        if server.model not in models:
            raise ConfigError(f"{key}: the server has {', '.join(models)}, not {server.model}.")
        for ids in filter(len, (spread, np.array(added))):
            theirs, ours = (
                await server.decode(ids.tolist()),
                tokenizer.decode(ids, keep_special=True),
            )
            if "".join(theirs.split()) != "".join(ours.split()):
                raise ConfigError(f"{key}: {server.model} has another tokenizer than the policy.")
        trial = Row(spread[:2], (Span(1, 0, np.zeros(1, np.float32)),))
        await server.score_rows([trial], (), config.objective.teacher_top_k)
        card = models[server.model]
    except UnreachableError as error:
        raise ConfigError(f"{key}: {error}") from None
    except (NoScoreError, LookupError, TypeError, StopIteration) as error:
        raise ConfigError(
            f"{key}: {server.root} cannot teach as a vLLM server does: {error}"
        ) from None
    finally:
        await server.close()
    version = f"{server.model} {card.get('root')}"
    return PinnedTeacher(f"{server.root}#{server.model}", version, card.get("max_model_len"))


def _check_pictures(teacher: PinnedTeacher, student: ModelSettings, key: str) -> None:
    if isinstance(teacher.model, str):
        raise ConfigError(
            f"{key}: the tasks have pictures, which a server cannot be sent beside token ids. "
            "Name the model itself."
        )
    if family_name(model_folder(teacher.model)) != (own := family_name(model_folder(student))):
        raise ConfigError(f"{key}: the tasks have pictures, so it must be a {own} model too.")


def _added_tokens(folder: Path) -> dict[int, str]:
    file = folder / "tokenizer.json"
    listed = json.loads(file.read_bytes()).get("added_tokens", ()) if file.exists() else ()
    return {each["id"]: each["content"] for each in listed}
