"""Turning stored lines and records into the answers of the read routes."""

import json
import math
import re
from dataclasses import asdict
from itertools import islice
from typing import Any

from rollbook.api.segments import NoVocabularyError, segments, vocabulary_of
from rollbook.output.terminal import question
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.parsing import MAX_DEPTH
from rollbook_core.redaction import without_keys
from rollbook_core.types import Task
from rollbook_storage.db.columns import storable
from rollbook_storage.queries.details import Details, Rollout
from rollbook_storage.queries.pace import Pace
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.queries.text import Phrase, prompt_messages
from rollbook_storage.runs.workers import LIVE
from rollbook_storage.store import Run

EXCERPT = 300  # characters
_LEAD = 30  # characters before a match
_PRUNED = "`rollbook prune` deleted this trajectory's tokens and log-probs. Its text is kept."


def run(line: RowDict) -> RowDict:
    config = without_keys(_plain(line["config"]))  # an earlier release may have stored some
    return line | {
        "config": config,
        "model": config.get("model", {}).get("name"),
        "max_steps": config.get("learner", {}).get("max_steps"),
    }


def pace(recent: Pace | None, shown_run: RowDict) -> RowDict | None:
    if recent is None:
        return None
    step, max_steps = shown_run["step"], shown_run["max_steps"]
    goes_on = max_steps and shown_run["status"] in LIVE
    return vars(recent) | {
        "seconds_left": recent.seconds_left(step, max_steps) if goes_on else None
    }


def summary(line: RowDict, wanted: Phrase | None) -> RowDict:
    texts = {"prompt": storable(question(line["prompt"])), "completion": line["completion"]}
    shown = line | {name: _excerpt(text, wanted) for name, text in texts.items()}
    if wanted:
        # From the last message back, as the question tells tasks apart and the opening does not.
        messages = reversed(prompt_messages(line["prompt"]))
        in_prompt = next((each for each in messages if wanted.regex.search(each[1])), None)
        for name, found in (("prompt_match", in_prompt), ("rollout_match", line["found"])):
            shown[name] = found and {"place": found[0], "pieces": _marked(found[1], wanted)}
    return shown


def group(found: Details) -> RowDict:
    rollouts = [_rollout(rollout) for rollout in found.rollouts]
    return found.group | {"task": _task(found.task), "trajectories": rollouts}


def trajectory(source: Run, found: Details) -> RowDict:
    [rollout] = found.rollouts
    shown = _rollout(rollout) | {"task": _task(found.task)}
    if (record := rollout.record) is None:
        return shown | {"sampling": None, "rows": [], "note": _PRUNED}
    try:
        vocabulary, note = vocabulary_of(source), None
    except NoVocabularyError as error:
        vocabulary, note = None, str(error)
    rows = [segments(row, record.pictures, vocabulary) for row in record.rows]
    if (teacher := rollout.row["teacher"]) and teacher["token_logprobs"]:
        logprobs = iter(teacher["token_logprobs"])
        for segment in (each for row in rows for each in row if each["kind"] == "sampled"):
            segment["teacher_logprobs"] = list(islice(logprobs, len(segment["ids"])))
    return shown | {"sampling": asdict(record.sampling), "rows": rows, "note": note}


def _rollout(rollout: Rollout) -> RowDict:
    pictures = rollout.record.pictures if rollout.record else ()
    pruning = rollout.record.rows[0].pruning if rollout.record and rollout.record.rows else None
    return rollout.row | {
        "pictures": [asdict(picture) for picture in pictures],
        "pruning": pruning and pruning.described(),
    }


def _task(task: Task) -> RowDict:
    columns = dict(task.columns)
    pictures = columns.pop(SHOWN, [])
    parts = {"key": task.key, "prompt": task.prompt, "answer": task.answer, "columns": columns}
    return {name: _plain(value) for name, value in parts.items()} | {"pictures": pictures}


def _marked(text: str, wanted: Phrase) -> list[str]:
    """Return the text around the first match, as pieces of which every second is a match."""
    first, *rest = re.split(f"({wanted.regex.pattern})", re.sub(r"\s+", " ", text))
    pieces = [first if len(first) <= _LEAD else "…" + first[-_LEAD:]]
    room = EXCERPT // 3
    for match, between in zip(rest[::2], rest[1::2], strict=True):
        if len(between) >= room:
            return [*pieces, match, between[: max(room, 0)] + "…"]
        pieces += [match, between]
        room -= len(match) + len(between)
    return pieces


def _excerpt(text: str, wanted: Phrase | None) -> str:
    found = wanted and wanted.regex.search(text)
    start = found.start() - EXCERPT // 8 if found and found.start() > EXCERPT // 4 else 0
    end = start + EXCERPT
    opening = "…" if start > 0 else ""
    closing = "…" if end < len(text) else ""
    return opening + text[start:end] + closing


def _plain(value: Any, depth: int = 0) -> Any:
    """Replace what a task may hold and a JSON answer may not."""
    if isinstance(value, dict | list) and depth > MAX_DEPTH:
        return json.dumps(value)
    if isinstance(value, dict):
        return {storable(key): _plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, depth + 1) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return storable(value) if isinstance(value, str) else value
