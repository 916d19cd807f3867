"""A short run by the real commands, with the engine and the placement that a user would get."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from rollbook.selftest.bench import Bench
from rollbook.selftest.catalogue import CheckError, Measured, expect, within

_STEPS = 10
_REWARD = '''
def letters(completion):
    """Something that a tiny random model can learn in a few steps."""
    return sum(c.isascii() and c.isalpha() for c in completion) / 8
'''
_WITHOUT_A_FAST_PATH = re.compile(r"(Running \w+|Training) without .*")
_FIGURES = """
SELECT count(logprob_gap) AS checked, max(logprob_gap) AS gap,
       (SELECT reward FROM evals ORDER BY step LIMIT 1) AS first,
       (SELECT reward FROM evals ORDER BY step DESC LIMIT 1) AS last
FROM steps
"""


def train(bench: Bench) -> Measured:
    bench.close_engine()
    folder, launcher = bench.folder("project"), "ray" if find_spec("ray") else "local"
    _write_project(folder, bench.model())

    def rollbook(*words: str) -> str:
        done = subprocess.run(
            [sys.executable, "-m", "rollbook", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=os.environ | {"ROLLBOOK_LAUNCHER": launcher},
            text=True,
        )
        print(done.stdout, flush=True)  # into the log
        if done.returncode:
            reason = re.search(r"(?<=^error: ).*|FAILED .*", done.stdout, re.MULTILINE)
            raise CheckError(f"rollbook {words[0]}: {reason[0] if reason else 'it crashed'}")
        return done.stdout

    if notice := _WITHOUT_A_FAST_PATH.search(rollbook("train", "selftest.yaml")):
        raise CheckError(notice[0])
    rollbook("verify")
    figures = json.loads(rollbook("sql", "--json", _FIGURES).splitlines()[-1])
    expect(figures["checked"] == _STEPS, f"samplers loaded {figures['checked']} of the versions")
    reward = f"reward from {figures['first']:.2f} to {figures['last']:.2f}"
    expect(figures["last"] > figures["first"] + 0.1, f"the model did not learn: {reward}")
    on_gpu = bench.has_gpu and launcher == "ray"
    where = "on Ray" if launcher == "ray" else "on the CPU, as Ray is not installed"
    note = f"{reward} in {_STEPS} steps, {where}"
    return within(figures["gap"], 0.1 if on_gpu else 1e-3, "a version's mean log-prob", note)


def _write_project(folder: Path, model: Path) -> None:
    (folder / "reward.py").write_text(_REWARD)
    for name, count in (("train", 100), ("eval", 32)):
        lines = (json.dumps({"prompt": f"{name} {number}"}) + "\n" for number in range(count))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    config = {
        "model": {"name": str(model)},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        # Few at once, or vLLM would record graphs for hundreds of sizes of batch.
        "sampler": {"max_new_tokens": 8, "max_concurrent_rollouts": 32},
        "rewards": ["reward.py:letters"],
        "learner": {"max_steps": _STEPS, "groups_per_step": 4, "learning_rate": 0.005},
    }
    (folder / "selftest.yaml").write_text(json.dumps(config))
