"""Agents through the command line: what is stored, scored, trained and refused."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

from rollbook.config import load_config
from rollbook.driver.eval_config import load_for_evaluation
from tests.support.episodes import TOOL_TEMPLATE

ROOT = Path(__file__).parents[3]
CHATTER = ("sampler.environment=toys.py:Chatter", "rewards=[environment]", "sampler.max_turns=3")
# A random model seldom writes EOS, and replies that are cut short are not trained on.
STOPS = f"sampler.stop_tokens={[*range(200, 320)]}"
ASKS = """
def turns(completion, episode):
    return len(episode["messages"]) + episode["reward"]
"""


@pytest.fixture
def project(project):
    shutil.copy(ROOT / "tests/sampler/rollouts/toys.py", project.folder)
    return project


def test_an_environment_is_learned_and_every_turn_can_be_queried(project):
    (project.folder / "asks.py").write_text(ASKS)
    rewards = "rewards=[environment, {name: 'asks.py:turns', weight: 0}]"
    project.train(*CHATTER, STOPS, rewards, "learner.max_steps=8", "sampler.target_concurrency=16")

    before, after = (reward for (reward,) in project.sql("SELECT reward FROM evals ORDER BY step"))
    assert after > 1.5 * before
    assert project.sql("SELECT DISTINCT ending, turns FROM trajectories") == [
        ("turns_limit_error", 3)
    ]
    assert not project.sql(
        "SELECT * FROM trajectories j WHERE completion_tokens <> "
        "(SELECT sum(completion_tokens) FROM turns WHERE trajectory_id = j.trajectory_id)"
    )
    assert project.value("SELECT count(*) FROM turns WHERE observation NOT LIKE 'You wrote%'") == 0
    extra = (
        "SELECT value - reward FROM scores JOIN trajectories USING (trajectory_id) "
        "WHERE function LIKE '%turns'"
    )
    assert {round(value, 6) for (value,) in project.sql(extra)} == {6}
    assert project.value("SELECT max(logprob_gap) FROM steps") < 1e-4
    assert project.value("SELECT max(max_staleness) FROM steps") <= 2
    assert project.value("SELECT min(value) FROM metrics WHERE name = 'turns'") == 3

    other = (*CHATTER, rewards, "sampler.environment=toys.py:Database")
    assert "sampler.environment was" in project.refusal("train", "toy.yaml", *other)

    for name in ("out.jsonl", "out.parquet"):
        project.run("export", name)
    line = json.loads((project.folder / "out.jsonl").read_text().splitlines()[0])
    assert [span["turn"] for span in line["rows"][0]["spans"]][-1] == len(line["episode"]) == 3
    assert pq.read_table("out.parquet").to_pylist()[0]["episode"] == line["episode"]


def test_a_warm_start_teaches_the_call_and_then_rl_begins_from_it(project):
    """The bundled recipe and its MCP server, on a tiny model."""
    call = {"function": {"name": "calculator", "arguments": {"expression": "3+4"}}}
    calls, seven = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}
    questions = [{"role": "user", "content": f"{name}: Sum?"} for name in "ab"]
    endings = [{"role": "assistant", "content": text} for text in "78"]
    shown = [{"messages": [asked, calls, seven, end]} for asked in questions for end in endings]
    project.write_tasks("shown.jsonl", shown)
    project.write_tasks("sums.jsonl", [{"prompt": "a: Sum?", "answer": 7}] * 16)
    project.write_tasks("held_out.jsonl", [{"prompt": "c: Sum?", "answer": 7}] * 16)
    config = yaml.safe_load(Path("toy.yaml").read_text()) | {
        "extends": "calculator_agent",
        "data": {"train": "sums.jsonl", "eval": "held_out.jsonl"},
        "sampler": {"max_new_tokens": 40},
        "rewards": ["last_number"],
        "warm_start": {"train": "shown.jsonl", "max_steps": 70, "learning_rate": 1e-2},
    }
    config["model"]["use_peft"] = False
    Path("toy.yaml").write_text(yaml.safe_dump(config))
    output = project.train("learner.max_steps=6", "learner.learning_rate=1e-3")

    evals = project.sql("SELECT run, step, reward FROM evals ORDER BY eval_id")
    assert [each[:2] for each in evals] == [
        ("toy-warm-start", 0),
        ("toy-warm-start", 70),
        ("toy", 0),
        ("toy", 6),
    ]
    base, taught, start, end = (each[2] for each in evals)
    assert base < taught == start < end
    assert f"Held-out reward before the warm start: {base:.3f}" in output
    commonest = (
        "SELECT tool, arguments, result FROM tool_calls WHERE run = 'toy' "
        "GROUP BY 1, 2, 3 ORDER BY count(*) DESC LIMIT 1"
    )
    assert project.sql(commonest) == [("calculator", '{"expression": "3+4"}', "7")]
    assert project.sql(
        "SELECT DISTINCT final_answer FROM trajectories WHERE completion = '7' AND run = 'toy'"
    ) == [("7",)]
    project.run("export", "model")
    assert "warm_start was" in project.refusal("train", "toy.yaml", "warm_start.max_steps=80")
    assert project.value("SELECT max(step) FROM steps") == 70
    is_apart = [load_for_evaluation("toy.yaml", words)[1] for words in ([], ["model.name=model"])]
    assert is_apart == [False, True]
    assert "step 70" in project.run("status", "--run", "toy-warm-start")


def test_limits_score_zero_and_a_broken_environment_stops_the_run_with_its_cause(project):
    project.run("eval", "toy.yaml", "sampler.max_turns=2", "sampler.num_generations_eval=2")
    assert project.sql("SELECT DISTINCT function, value FROM scores") == [("ending", 0)]
    metrics = dict(project.sql("SELECT name, value FROM eval_metrics"))
    assert (metrics["pass@2"], metrics["truncated_ratio"]) == (0, 1)

    project.write_tasks("faults.jsonl", [{"prompt": "Go", "fault": "reset"}])
    words = ("sampler.environment=toys.py:Faulty", "data.train=faults.jsonl", "data.eval=null")
    assert "Faulty.reset raised OSError" in project.refusal(
        "train", "toy.yaml", "run.name=b", *words
    )
    found = project.sql("SELECT DISTINCT ending, reward, turns FROM trajectories", run="b")
    assert found == [("failed_error", None, 0)]


def test_tools_are_refused_for_a_model_whose_calls_cannot_be_read(project, tiny_model):
    model = shutil.copytree(tiny_model, project.folder / "model")
    template = TOOL_TEMPLATE.replace("c.function | tojson", "c.function.name")
    (model / "chat_template.jinja").write_text(template)
    words = ("toy.yaml", f"model.name={model}", "sampler.tools=[toys.py:add]")
    why = f"{model}'s chat template writes tool calls in a format that Rollbook cannot read"
    assert why in project.refusal("train", *words)
    assert why in project.failure("doctor", *words)
    assert "Call format: glm, by" in project.run("doctor", *words, "sampler.tool_call_parser=glm")


def test_recipes_find_their_files_from_any_directory(project):
    config = load_config("calculator_agent")
    assert Path(config.sampler.mcp_servers).is_file()
    assert Path(config.warm_start.train).is_file()
    assert Path(load_config(ROOT / "examples/environments/guess.yaml").data.train).is_file()
