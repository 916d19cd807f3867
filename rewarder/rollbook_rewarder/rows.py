"""Scoring rows that hold a completion beside its task."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rollbook_core.errors import DataError
from rollbook_core.records import Task, Verdict, derive_seed
from rollbook_core.tasks.layouts.values import function_names
from rollbook_core.tasks.names import ALIASES
from rollbook_core.tasks.rows import BadRowError, fold
from rollbook_rewarder.reward import Request
from rollbook_rewarder.rules.text import show
from rollbook_rewarder.scorer import Scorer

Row = dict[str, Any]
_DETAILS = ("reward_scores", "reward_error")


@dataclass(frozen=True)
class _Line:
    row: Row
    task: Task
    completion: str


def score_rows(scorer: Scorer, rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[Row, Verdict]]:
    """Yield each row with its verdict, in order. Rows stream unless a reward sees whole groups."""
    lines = enumerate(_read(scorer, where, row) for where, row in rows)
    groups: Iterable[list[tuple[int, _Line]]] = ([each] for each in lines)
    if any(reward.sees_group for reward in scorer.rewards):
        by_task = defaultdict(list)
        for place, line in lines:
            by_task[_group_key(line)].append((place, line))
        groups = by_task.values()
    ready, turn = {}, 0
    for members, verdicts in scorer.in_order((each, _request(each)) for each in groups):
        for (place, line), verdict in zip(members, verdicts, strict=True):
            ready[place] = line.row, verdict
        while turn in ready:
            yield ready.pop(turn)
            turn += 1


def _read(scorer: Scorer, where: str, row: Row) -> _Line:
    # A file that was scored before must not keep the old details beside its new reward.
    row = {name: value for name, value in row.items() if name not in _DETAILS}
    names = {fold(name): name for name, value in row.items() if value is not None}

    def get(role: str) -> Any:
        found = (names[key] for alias in (role, *ALIASES[role]) if (key := fold(alias)) in names)
        return next((row[name] for name in found), None)

    completion = get("completion")
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        completion = completion[-1].get("content")
    if completion is None:
        raise DataError(f"{where}: has no `completion`. Its columns are {', '.join(row)}.")
    if not isinstance(completion, str | int | float):
        raise DataError(f"{where}: `completion` must be text, not {show(completion)}.")
    prompt, chosen = get("prompt") or get("messages") or "", get("score_funcs")
    is_chat = isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)
    own = ("prompt", "answer", "completion", "completion_ids", "score_funcs")
    columns = {name: value for name, value in row.items() if name not in own}
    try:
        columns |= {"score_funcs": function_names(chosen)} if chosen else {}
    except BadRowError as error:
        raise error.at(where) from None
    task = Task(where, prompt if is_chat else str(prompt), get("answer"), columns, where)
    scorer.check(task)
    return _Line(row, task, str(completion))


def describe(verdict: Verdict) -> Row:
    """Return the columns that a verdict adds to its row."""
    added: Row = {"reward": verdict.reward}
    if len(verdict.scores) > 1:
        added["reward_scores"] = {score.function: score.value for score in verdict.scores}
    if errors := [f"{score.function}: {score.error}" for score in verdict.scores if score.error]:
        added["reward_error"] = "; ".join(errors)
    return added


def _group_key(line: _Line) -> str:
    """Rows form a group by `group_id`, and only if the task is the same in all of them."""
    task = line.task
    return json.dumps([line.row.get("group_id"), task.prompt, task.answer], default=str)


def _request(members: list[tuple[int, _Line]]) -> Request:
    lines = [line for _, line in members]
    ids: list[Any] = [line.row.get("completion_ids") for line in lines]
    texts = [line.completion for line in lines]
    return Request(
        lines[0].task, texts, token_ids=None if None in ids else ids, seed=derive_seed(texts)
    )
