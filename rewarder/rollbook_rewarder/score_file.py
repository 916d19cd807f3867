"""`rollbook score`: scoring the rows of a file, each with a completion beside its task."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rollbook_core.data.completions import CompletionReader
from rollbook_core.data.media import media_of
from rollbook_core.types import Score, Task, Verdict, derive_seed
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer

Row = dict[str, Any]
_DETAILS = ("reward_scores", "reward_error")
_PART_OF_TASK = ("group_id", "score_funcs", "duration", "task_type", "answer_schema")
# A null may stand for a generation that failed, so it is not scored as an empty reply.
_UNSCORED = Verdict(None, (Score("completion", "", None, "it is null, or an empty cell"),))


@dataclass(frozen=True)
class _Line:
    index: int
    row: Row
    task: Task
    completion: str | None


def score_rows(
    scorer: Scorer,
    rows: Iterable[tuple[str, Row]],
    reader: CompletionReader | None = None,
    system_prompt: str | None = None,
) -> Iterator[tuple[Row, Verdict]]:
    """Yield each row with its verdict, in order. Rows stream unless a reward sees whole groups."""
    reader = reader or CompletionReader()
    lines = (_read(scorer, reader, index, *located) for index, located in enumerate(rows))
    groups: Iterable[list[_Line]] = ([line] for line in lines)
    if any(reward.scores_whole_group for reward in scorer.rewards):
        by_task = defaultdict(list)
        for line in lines:
            by_task[line.index if line.completion is None else _group_key(line)].append(line)
        groups = by_task.values()
    requests = ((group, _request(group, system_prompt)) for group in groups)
    scored = {}
    next_index = 0
    for group, verdicts in scorer.score_stream(requests):
        for line, verdict in zip(group, verdicts or [_UNSCORED], strict=True):
            scored[line.index] = line.row, verdict
        while next_index in scored:
            yield scored.pop(next_index)
            next_index += 1


def _read(scorer: Scorer, reader: CompletionReader, index: int, where: str, row: Row) -> _Line:
    # A file that was scored before must not keep the old details beside its new reward.
    row = {name: value for name, value in row.items() if name not in _DETAILS}
    task, completion = reader.read(where, row)
    scorer.check(task)
    return _Line(index, row, task, completion)


def describe(verdict: Verdict) -> Row:
    """Return the columns that a verdict adds to its row."""
    added: Row = {"reward": verdict.reward}
    if len(verdict.scores) > 1:
        added["reward_scores"] = {score.function: score.value for score in verdict.scores}
    if errors := [f"{score.function}: {score.message}" for score in verdict.scores if score.error]:
        added["reward_error"] = "; ".join(errors)
    return added


def _group_key(line: _Line) -> str:
    """Rows form a group by `group_id`, and only if the task is the same in all of them."""
    task = line.task
    parts = [task.columns.get(name) for name in _PART_OF_TASK]
    return json.dumps([task.prompt, task.answer, media_of(task), parts], default=str)


def _request(lines: list[_Line], system_prompt: str | None) -> Request:
    has_ids = all(line.row.get("completion_ids") is not None for line in lines)
    texts = [line.completion for line in lines if line.completion is not None]
    return Request(
        lines[0].task,
        texts,
        token_ids=[line.row["completion_ids"] for line in lines] if has_ids else None,
        seed=derive_seed(texts),
        columns=[line.task.columns for line in lines],
        system_prompt=system_prompt,
    )
