"""Turning stored lines and records into the answers of the read routes."""

import json
import math
import re
from dataclasses import asdict
from typing import Any

from rollbook.api.tokens import NoVocabularyError, segments, vocabulary_of
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.redaction import without_keys
from rollbook_core.types import Task
from rollbook_storage.db.columns import storable
from rollbook_storage.queries.details import Details, Rollout
from rollbook_storage.queries.pages import Line
from rollbook_storage.store import Run

EXCERPT = 300  # characters
_DEEPEST = 40
_PRUNED = "`rollbook prune` deleted this trajectory's tokens and log-probs. Its text is kept."


def run(line: Line) -> Line:
    config = without_keys(_plain(line["config"]))  # an earlier release may have stored some
    return line | {
        "config": config,
        "model": config.get("model", {}).get("name"),
        "max_steps": config.get("learner", {}).get("max_steps"),
    }


def summary(line: Line, wanted: str | None) -> Line:
    texts = {"prompt": _question(line["prompt"]), "completion": line["completion"]}
    return line | {name: _excerpt(text, wanted) for name, text in texts.items()}


def group(found: Details) -> Line:
    members = [_rollout(member) for member in found.members]
    return found.group | {"task": _task(found.task), "trajectories": members}


def trajectory(source: Run, found: Details) -> Line:
    [member] = found.members
    shown = _rollout(member) | {"task": _task(found.task)}
    if (record := member.record) is None:
        return shown | {"sampling": None, "rows": [], "note": _PRUNED}
    try:
        vocabulary, note = vocabulary_of(source), None
    except NoVocabularyError as error:
        vocabulary, note = None, str(error)
    rows = [segments(row, record.pictures, vocabulary) for row in record.rows]
    return shown | {"sampling": asdict(record.sampling), "rows": rows, "note": note}


def _rollout(member: Rollout) -> Line:
    pictures = member.record.pictures if member.record else ()
    pruning = member.record.rows[0].pruning if member.record and member.record.rows else None
    return member.line | {
        "pictures": [asdict(picture) for picture in pictures],
        "pruning": pruning and pruning.described(),
    }


def _task(task: Task) -> Line:
    columns = dict(task.columns)
    pictures = columns.pop(SHOWN, [])
    parts = {"key": task.key, "prompt": task.prompt, "answer": task.answer, "columns": columns}
    return {name: _plain(value) for name, value in parts.items()} | {"pictures": pictures}


def _question(prompt: str) -> str:
    """A chat's first characters are its system prompt, which tells no two tasks apart."""
    try:
        messages = json.loads(prompt) if prompt.startswith("[{") else []
        asked = [each["content"] for each in messages if each["role"] == "user"]
    except (ValueError, RecursionError, KeyError, TypeError):
        return prompt
    return storable(asked[-1]) if asked and isinstance(asked[-1], str) else prompt


def _excerpt(text: str, wanted: str | None) -> str:
    found = wanted and re.search(re.escape(wanted), text, re.IGNORECASE)
    start = found.start() - EXCERPT // 8 if found and found.start() > EXCERPT // 4 else 0
    end = start + EXCERPT
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))


def _plain(value: Any, depth: int = 0) -> Any:
    """Replace what a task may hold and a JSON answer may not."""
    if isinstance(value, dict | list) and depth > _DEEPEST:
        return json.dumps(value)
    if isinstance(value, dict):
        return {storable(key): _plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, depth + 1) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return storable(value) if isinstance(value, str) else value
