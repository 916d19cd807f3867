"""A run on chat prompts, with text in every place that a search reads."""

from rollbook_core.types import Episode, Task, ToolCall, Turn
from rollbook_storage.db import schema
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import task_row
from tests.support.records import IN_ORDER, SimulatedRun, trajectory

FILLER = "Some words that matter little. " * 30
_SYSTEM = {"role": "system", "content": f"{FILLER}Answer in \\boxed{{}}. {FILLER}Be brief."}
_CALL = {"function": {"name": "weather", "arguments": {"city": "Paris"}}}
_PROMPTS = [
    [_SYSTEM, {"role": "user", "content": 'Say "hello world".'}],
    [
        _SYSTEM,
        {"role": "user", "content": "Begin."},
        {"role": "assistant", "content": "🙂 Über alles", "tool_calls": [_CALL]},
        {"role": "user", "content": "The first\nsecond line."},
    ],
    '[{"a": 1}]',
]


def chat_run(stack, store):
    """Make the run `chats`: three tasks, with two rollouts each."""
    played = SimulatedRun(stack, store, StalenessBudget(3, 0, 9), tasks=3, name="chats")
    with played.run.write() as db:
        for position, prompt in enumerate(_PROMPTS):
            row = task_row(Task(str(position), prompt), position, IN_ORDER)
            mine = schema.tasks.update().filter_by(run_id=played.run.id, position=position)
            db.execute(mine.values(row))
    call = ToolCall("1", "find", "{}", f"{FILLER}A NEEDLE, and a needle. {FILLER}")
    episode = Episode((Turn("lookup()", calls=(call,), observation="The door\nopens."),))
    odd = [trajectory(completion=f'{FILLER}"Hello\n\nWorld"'), trajectory(episode=episode)]
    played.sampler.submit(
        {work.lease: odd if work.position == 2 else [trajectory()] * 2 for work in played.claim()}
    )
    played.score()
    return played
