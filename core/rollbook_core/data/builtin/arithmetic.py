"""The quickstart's tasks: one small calculation each, with none in both splits."""

from collections.abc import Iterator

from rollbook_core.types import Split, Task, derive_seed

_HELD_OUT = 200


def arithmetic_tasks(split: Split) -> Iterator[Task]:
    calculations = sorted(_calculations(), key=derive_seed)
    part = calculations[:_HELD_OUT] if split == "eval" else calculations[_HELD_OUT:]
    for number, (question, answer) in enumerate(part, 1):
        where = f"builtin:arithmetic, task {number}"
        yield Task(str(number), f"What is {question}?", str(answer), where=where)


def _calculations() -> Iterator[tuple[str, int]]:
    # The larger number always comes first, so no held-out sum is a training sum turned round.
    for large in range(2, 41):
        for small in range(1, min(large, 20) + 1):
            yield f"{large} + {small}", large + small
            yield f"{large} - {small}", large - small
            if large <= 12:
                yield f"{large} * {small}", large * small
                yield f"{large * small} / {small}", large
