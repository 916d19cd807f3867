"""Checking posted tasks against their run, so that their sender hears of a bad one."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

from rollbook.api.bodies import MAX_TASK_CHARACTERS, NewTask
from rollbook.config.extension import extension_of
from rollbook.runs import with_own_blobs
from rollbook_core.data.media import fingerprint
from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.data.posted import posted_task
from rollbook_core.data.rows import BadRowError, brief
from rollbook_core.data.schemas.values import structured
from rollbook_core.errors import ConflictError, DataError, did_you_mean
from rollbook_core.models.vision.images import decode_image
from rollbook_core.models.vision.sources import Source
from rollbook_core.parsing import MAX_DEPTH
from rollbook_core.types import Message, Task
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_rewarder.judges.rewards import JUDGE_REWARDS
from rollbook_rewarder.reward import NOT_APPLICABLE
from rollbook_rewarder.rules import RULES
from rollbook_rewarder.rules.references import read_schema, read_texts
from rollbook_rewarder.scorer import names_of
from rollbook_rewarder.settings import RewardSettings
from rollbook_storage.queues.posted_tasks import Posting
from rollbook_storage.store import Run

_as_json = json.JSONEncoder(sort_keys=True, allow_nan=False).encode
_COMPARE_TEXTS = {"math", *JUDGE_REWARDS} - {"pairwise"}


class TaskValidator:
    """It only reads answers. Users' functions and judges are loaded by the rewarder alone."""

    def __init__(self, run: Run) -> None:
        row = run.row()
        if not row.config:
            raise ConflictError(f"Run {run.name} is still starting. Send the tasks again shortly.")
        if row.status == "finished":
            raise ConflictError(f"Run {run.name} is finished ({row.reason}).")
        if not row.config["sampler"]["enable_sampling"]:
            raise ConflictError(f"Run {run.name} samples nothing, so it takes no tasks.")
        self._run, self._has_vision = run, bool(row.identity.get("family"))
        self._rewards = [RewardSettings.model_construct(**each) for each in row.config["rewards"]]
        self._names = [names_of(each) for each in self._rewards]
        self._record, self._extension = row.config, extension_of(row.config["model"])
        self._teaching = ObjectiveSettings.model_construct(
            **row.config["objective"]
        ).algorithm.teaching()
        self._media: set[str] = set()

    def postings(self, tasks: Sequence[NewTask], *, in_bulk: bool) -> list[Posting]:
        """Return the tasks as they are stored. Their media are stored once all have passed."""
        checked = []
        for place, task in enumerate(tasks):
            try:
                checked.append(self._posting(task))
            except BadRowError as error:
                raise error.at(f"tasks.{place}" if in_bulk else "task") from None
        if self._media:
            blobs = with_own_blobs(self._run).media
            for url in self._media:
                blobs.put(url.encode())
        return checked

    def _posting(self, new: NewTask) -> Posting:
        task = posted_task(new.key or "", new.prompt, new.answer, new.columns)
        if not isinstance(prompt := task.prompt, str):
            _check_calls(prompt)
        if new.images or new.videos:
            task = replace(task, columns=task.columns | self._media_columns(new))
        try:
            content = _as_json([task.key, prompt, task.answer, task.columns, new.priority])
        except ValueError:
            raise BadRowError("it holds NaN or too large a number") from None
        if len(content) > MAX_TASK_CHARACTERS:
            raise BadRowError(f"apart from media it is over {MAX_TASK_CHARACTERS:,} characters")
        self._check_rewards(task)
        try:
            if self._teaching:
                self._teaching.check(task)
        except DataError as error:
            raise BadRowError(str(error).removesuffix(".")) from None
        if self._extension:
            self._extension.check_posted_task(self._record, task)
        digest = new.idempotency_key and hashlib.sha256(content.encode()).hexdigest()[:32]
        return Posting(task, new.priority, new.idempotency_key, digest)

    def _media_columns(self, new: NewTask) -> dict[str, list[str]]:
        """Name each file by the blob that will hold its URL. A sampler fits it to the model."""
        if not self._has_vision:
            raise BadRowError("the run's model cannot be shown images or videos")
        columns = {}
        for name, kind, urls in ((IMAGES, "image", new.images), (VIDEOS, "video", new.videos)):
            if str(new.prompt).count(f"<{kind}>") > len(urls):
                raise BadRowError(f"the prompt has more <{kind}> markers than {kind}s")
            for url in set(urls) - self._media:
                with Source(kind, url).open() as file:
                    if kind == "image":
                        decode_image(file.read())
                self._media.add(url)
            if urls:
                columns[name] = [f"sha256:{fingerprint(url)}" for url in urls]
        return columns

    def _check_rewards(self, task: Task) -> None:
        chosen, applies = self._chosen(task.columns.get("score_funcs")), False
        for settings, names in zip(self._rewards, self._names, strict=True):
            if chosen is not None and names.isdisjoint(chosen):
                continue
            try:
                reference = _reference(settings.name, task)
            except ValueError as error:
                raise BadRowError(f"{settings.label or settings.name} {error}") from None
            if reference is not NOT_APPLICABLE and settings.weight != 0:
                applies = True
        if self._rewards and not applies:
            raise BadRowError("no reward with a weight applies to it")

    def _chosen(self, names: object) -> list[str] | None:
        if names is None:
            return None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise BadRowError("score_funcs must be a list of names", brief(names))
        known = set().union(*self._names)
        if unknown := [name[:200] for name in names if name not in known]:
            hint = did_you_mean(unknown[0], known)
            raise BadRowError(
                f"score_funcs names {unknown[0]!r}, which is no reward of the run.{hint}"
            )
        return names


def _reference(reward: str, task: Task) -> object:
    """Read a task as a built-in reward will. Too many that it cannot read would stop the run."""
    if reward in _COMPARE_TEXTS:
        return read_texts(task), read_schema(task)
    read = RULES[reward].read if reward in RULES else None
    return read(task) if read else None


def _check_calls(messages: list[Message]) -> None:
    if not all(_is_call(call) for each in messages for call in each.get("tool_calls", ())):
        raise BadRowError(
            "each of `tool_calls` needs a `name`, and `arguments` as an object",
            f"nested at most {MAX_DEPTH} deep",
        )


def _is_call(call: object) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    return isinstance(structured(function.get("arguments") or {}), dict)
