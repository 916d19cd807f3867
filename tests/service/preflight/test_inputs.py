"""A config whose files, model, rewards or tools cannot be used leaves nothing behind."""

import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("learner.max_step=3", "Did you mean max_steps"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("data.eval=bad.jsonl", "bad.jsonl, line 2"),
        ("model.name=nobody/no-such-model", "nobody/no-such-model"),
        ("store.blob_url=key:secret@127.0.0.1:9000/bucket", "Begin it with minio://"),
        ("rewards=mine.py:leters", "Did you mean letters"),
        ("objective.loss=mine.py:absent", "no function 'absent'"),
        ("store.database_url=postgresql://me:pw@127.0.0.1:1/db", "me:***@127.0.0.1:1"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(project, change, message):
    (project.folder / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    assert message in project.refusal("train", "toy.yaml", change)
    assert not (project.folder / "runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sampler.mcp_servers=servers.json"], "gone"),
        (["sampler.mcp_servers=none.json"], "none.json"),
        (["sampler.environment=toys.py:add"], "toys.py:add is not a class"),
        (["sampler.environment=toys.py:Counter"], "line 1: toys.py:Counter.reset takes `target`"),
        (["sampler.environment=toys.py:Chatter", "sampler.end_on_plain_reply=true"], "no effect"),
        (["sampler.tools=toys.py:add", "sampler.deny_tools=ad"], "matches no tool"),
        (["sampler.tools=toys.py:add", "sampler.new_context=discard_all"], "agent_config_path"),
        (["sampler.tools=toys.py:add", "sampler.enable_repetition_compress=true"], "no effect"),
        (["sampler.tool_call_parser=mistral"], "tool_call_parser has no effect"),
        (["rewards=[environment]"], "sampler.environment is not set"),
        (["warm_start.train=none.jsonl"], "none.jsonl"),
        (["warm_start.train=train.jsonl", "warm_start.max_step=2"], "Did you mean max_steps?"),
    ],
)
def test_bad_agent_settings_are_refused_before_anything_is_stored(project, words, message):
    shutil.copy(ROOT / "tests/sampler/rollouts/toys.py", project.folder)
    servers = {"mcpServers": {"gone": {"command": "python", "args": ["-c", "exit(3)"]}}}
    Path("servers.json").write_text(json.dumps(servers))
    assert message in project.refusal("train", "toy.yaml", *words)
    assert not Path("runs").exists()
