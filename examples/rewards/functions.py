"""Three ways to write a reward. Try one:

rollbook score --reward examples/rewards/functions.py:brevity examples/rewards/completions.jsonl
"""

import ast
import asyncio


def brevity(completion: str, limit: int = 1000) -> float:
    """One completion at a time. The entry's `options` can set `limit`."""
    return max(0, 1 - len(completion) / limit)


def agreement(completions: list[str], **columns: object) -> list[float | None]:
    """The whole group, as in TRL: the share of the others that say the same."""
    if (others := len(completions) - 1) == 0:
        return [None]  # not applicable
    return [(completions.count(text) - 1) / others for text in completions]


async def parses(completion: str) -> bool:
    """Async, as a call to a sandbox or another service would be."""
    try:
        await asyncio.to_thread(ast.parse, completion)
    except (SyntaxError, ValueError):
        return False  # the model's fault is a 0; any other exception is a failure
    return True
