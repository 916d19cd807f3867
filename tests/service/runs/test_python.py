"""`rollbook.train` and `rollbook.evaluate`, given Python's own objects."""

import asyncio
import functools
import json
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load, load_file

import rollbook
from rollbook.config import load_config
from rollbook.driver.arguments import Arguments
from rollbook_sampler.tools.toolbox import open_toolbox
from tests.support.hub_server import local_hub

API_KEY = "sk-0123456789abcdef0123"
GRADER_KEY = "open sesame"


@contextmanager
def configured(config, overrides, **objects):
    given = Arguments(config, overrides, **objects)
    with given.available(loaded := load_config(given.config, given.overrides)):
        yield loaded


def paying(scale, api_key=API_KEY):
    def letters(completions, level, log_metric, log_extra, **_):
        counts = [sum(map(str.isalpha, each[0]["content"])) for each in completions]
        log_metric("level", level[0])
        log_extra("count", counts)
        log_extra("key", [api_key] * len(counts))
        return [scale * count for count in counts]

    return letters


def test_a_program_trains_stops_resumes_and_takes_its_results(
    project, tiny_model, capsys, monkeypatch
):
    class Length:
        async def __call__(self, completion):
            return len(completion)

    def chats(word, count):
        return [
            {"prompt": [{"role": "user", "content": f"{word} {n}"}], "answer": "1", "level": n}
            for n in range(count)
        ]

    config = {
        "run": {"name": "toy"},
        "model": {"name": tiny_model, "use_peft": True},
        "sampler": {"max_new_tokens": 8, "num_generations": 4, "max_staleness": 0},
        "rewarder": {"processes": 1},
        "learner": {"groups_per_step": 2, "learning_rate": np.float32(5e-3)},
    }
    events = []

    def train(then, max_steps=500, call=rollbook.train, scale=0.1, **others):
        return call(
            config,
            {"learner.max_steps": max_steps},
            train_data=pd.DataFrame(chats("Task", 50)),
            eval_data={"one": chats("Q", 3), "two": chats("R", 2)},
            rewards=[
                {"name": paying(scale), "secrets": {"grader": GRADER_KEY}},
                (Length(), 0.01),
                {"name": "last_number", "weight": 0},
            ],
            callbacks=[events.append, lambda event: event.kind == "step" and then(event)],
            **others,
        )

    def state():
        [run] = stopped.table("runs").itertuples()
        assert run.step == stopped.table("kept_steps").step.max()
        return run.status, run.reason

    stopped = train(lambda event: event.stop("enough"))
    assert (stopped.finished, state()) == (False, ("stopped", "enough"))
    with pytest.raises(ZeroDivisionError):
        train(lambda event: 1 / 0)
    assert state() == ("stopped", "a callback raised ZeroDivisionError")
    reached = int(stopped.table("steps").step.max())
    with pytest.raises(KeyboardInterrupt):
        train(lambda event: event.step == reached + 1 and signal.raise_signal(signal.SIGINT))
    assert state() == ("stopped", "stopped by a signal")
    last = int(stopped.table("steps").step.max()) + 1
    result = train(lambda event: None, last)
    assert (result.finished, result.step) == (True, last)

    steps = [event for event in events if event.kind == "step"]
    assert [event.step for event in steps] == list(range(1, last + 1))
    assert [event.metrics["loss"] for event in steps] == list(result.table("steps").loss)
    told = {(e.step, e.eval_set): e.metrics["reward"] for e in events if e.kind == "eval"}
    stored = result.table("eval_metrics").query("name == 'reward'")
    assert told == {(row.step, row.eval_set): row.value for row in stored.itertuples()}
    assert len(events) - last == len(told) == 4

    scores = result.table("scores")
    assert len(scores.groupby(["function", "version"])) == 3  # no start saw another version
    values = scores.pivot(index="trajectory_id", columns="function", values="value")
    rollouts = result.table("trajectories").set_index("trajectory_id").loc[values.index]
    assert list(rollouts.reward) == pytest.approx(list(values.letters + 0.01 * values.Length))
    assert list(values.Length) == list(rollouts.completion.str.len())
    logged = pd.DataFrame(map(json.loads, scores.query("function == 'letters'").logged))
    assert list(logged["count"]) == pytest.approx(list(10 * values.letters))
    assert set(logged["key"]) == {"***"}
    for event in steps:
        assert event.metrics["logged/count"] == pytest.approx(10 * event.metrics["reward/letters"])
        assert 0 <= event.metrics["logged/level"] < 50

    edited = train(lambda event: None, last, rollbook.evaluate, scale=0.2, step=0)
    assert "This scores step 0 of toy apart" in capsys.readouterr().out
    assert (edited.step, len(events) - last) == (0, 6)
    with pytest.raises(rollbook.RollbookError, match="the reward letters has another version"):
        train(lambda event: None, last, scale=0.2)
    assert result.table("scores").equals(scores)

    adapter = result.export("best", best=True)
    apart = rollbook.evaluate(model=adapter, eval_data=["Z"], rewards=lambda completion: 7)
    assert (apart.reward, list(apart.table("trajectories").reward)) == (7, [7])
    with local_hub(monkeypatch) as hub:
        assert result.push_to_hub("toy", best=True) == f"{hub.url}/me/toy"
        assert hub.files["me/toy"] == {file.name: file.read_bytes() for file in adapter.iterdir()}
        assert hub.is_private == {"me/toy": True}
        project.run("export", "merged", "--merge", "--push-to-hub", "me/toy")
        assert not any("adapter" in name for name in hub.files["me/toy"])
        pushed = load(hub.files["me/toy"]["model.safetensors"])
        assert all(pushed[k].equal(v) for k, v in load_file("merged/model.safetensors").items())
        project.run("export", "--push-to-hub", "us/open", "--public")
        assert "is public" in project.refusal("export", "--push-to-hub", "us/open")
        with pytest.raises(rollbook.RollbookError, match="hf auth login"):
            result.push_to_hub("toy", token="hf_wrong")
        assert len(hub.messages) == 3
    for file in [*Path("runs").rglob("*"), *adapter.iterdir()]:
        content = file.read_bytes() if file.is_file() else b""
        assert API_KEY.encode() not in content
        assert GRADER_KEY.encode() not in content


def test_each_rollout_gets_its_own_copy_of_a_tools_state():
    class Counter:
        total = 0

        def add(self, amount: int, factor: int) -> int:
            """Add to the total."""
            self.total += factor * amount
            return self.total

    counter = Counter()
    tools = {"add": functools.partial(counter.add, factor=2), "total": lambda: counter.total}

    async def rollouts(settings):
        async with open_toolbox(settings) as toolbox:
            for _ in range(2):
                async with toolbox.session() as session:
                    added = await session.call("add", {"amount": 3}, list)
                    yield added.content, (await session.call("total", {}, list)).content

    async def play(settings):
        return [each async for each in rollouts(settings)]

    with configured("quickstart", (), tools=tools) as config:
        assert asyncio.run(play(config.sampler)) == [("6", "6")] * 2
    assert counter.total == 0


def test_arguments_become_the_names_of_a_config(tmp_path):
    config = {"extends": "quickstart", "objective": {"loss": lambda logprobs: -logprobs}}
    rewards = [lambda completion: 1, (lambda completion: 2, 0.5), ("math", 2), json.dumps]
    data = {"train_data": ["What is 1/2?", "And 1/3?"], "eval_data": [tmp_path / "a", "b.jsonl"]}
    with configured(config, ["rewards.0.timeout=5"], rewards=rewards, **data) as loaded:
        assert loaded.objective.loss == "python:lambda"
        assert [(each.name, each.label, each.weight) for each in loaded.rewards] == [
            ("python:lambda_2", "lambda", 1),
            ("python:lambda_3", "lambda_2", 0.5),
            ("math", None, 2),
            ("json:dumps", "dumps", 1),
        ]
        assert (loaded.rewards[0].timeout, loaded.learner.max_steps) == (5, 30)
        assert loaded.data.train == "python:train_data"
        assert loaded.data.eval == f"{tmp_path}/a:b.jsonl"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": 7}, "Give a name, path or dict"),
        ({"config": {"extends": "quickstart", "learner": {"lr": 1}}}, "config: learner.lr is not"),
        ({"overrides": {"learner.max_steps": object()}}, "learner.max_steps is a object"),
        ({"overrides": ["rewards=[math]"], "rewards": len}, "rewards is given both"),
        ({"overrides": ["rewards=[python:mine]"]}, "given in Python"),
        ({"overrides": [{"prompt": "a"}]}, "Give the tasks as train_data"),
        ({"overrides": pd.DataFrame({"prompt": ["a"]})}, "Give the tasks as train_data"),
        ({"eval_data": {"prompt": ["a"], "answer": ["b"]}}, "`prompt` is a column's name"),
        ({"rewards": [len, 0.5]}, "with a weight in a tuple"),
        ({"rewards": {"brief": len}}, "with a weight in a tuple"),
        ({"tools": [lambda: 1]}, "a lambda has no name"),
        ({"callbacks": [lambda: 1]}, "must take one event"),
        ({"callbacks": object()}, "must be a plain function"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rollbook.RollbookError, match=message):
        rollbook.train(**{"config": "quickstart"} | arguments)
