"""Teachers on vLLM: a real engine and a real server, and a stand-in for a server's faults."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx2
import psutil
import pytest
from fastapi import FastAPI, Request, Response

from rollbook_sampler.engines.vllm import launch
from tests.support.models import load, make_model, make_tokenizer
from tests.support.service import launched
from tests.support.showcase import serving
from tests.support.teachers import ALONE, assert_scored_by

KEY = "a-key-for-the-teacher"


@contextmanager
def vllm_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # `vllm serve` asks for the version of a package named vllm, and the CPU build has another name.
    words = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    words += ["--model", folder, "--api-key", KEY]
    words += ["--host", "127.0.0.1", "--port", port, "--served-model-name", "big"]
    words += ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", 1 << 26]
    words += ["--max-model-len", 256, "--gpu-memory-utilization", 0.1]
    variables = os.environ | launch._FIXED | launch._CPU_DEFAULTS
    with Path("server.log").open("w") as log:
        server = psutil.Popen(
            [*map(str, words)], env=variables, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        while True:
            assert server.poll() is None, Path("server.log").read_text()
            with suppress(httpx2.ConnectError):
                httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


@pytest.mark.vllm
def test_on_ray_one_teacher_is_a_vllm_engine_and_one_a_vllm_server(on_ray, tmp_path):
    near, far = (make_model(tmp_path / name, seed=n) for n, name in enumerate(["near", "far"], 1))
    rows = [{"prompt": f"Task {n}", "teacher": ["near", "far"][n % 2]} for n in range(12)]
    on_ray.write_tasks("train.jsonl", rows)
    with vllm_server(far) as url:
        words = [f"objective.teacher_model={{near: {near}, far: '{url}'}}", "teacher.engine=vllm"]
        words += [
            "objective.teacher_top_k=4",
            f"teacher.api_key={KEY}",
            "sampler.engine=transformers",
        ]
        with launched(*ALONE, *words) as process:
            shown = process.stdout.read()
            assert process.wait() == 0, shown
    assert_scored_by(on_ray, {"near": load(near), "far": load(far)})
    assert on_ray.sql("SELECT count(kl) FROM teacher_scores GROUP BY teacher") == [(6,), (6,)]


@pytest.fixture
def server():
    """It gives every token a log-prob of -2. `fault` may give a status or a body instead."""
    app, tokenizer = FastAPI(), make_tokenizer()
    state = SimpleNamespace(fault=lambda count: None, count=0, shift=0, keys=set())

    @app.get("/v1/models")
    def models():
        return {"data": [{"id": "big", "root": "big", "max_model_len": 999}]}

    @app.post("/detokenize")
    def detokenize(body: dict):
        return {"prompt": tokenizer.decode([each + state.shift for each in body["tokens"]])}

    @app.post("/v1/completions")
    async def complete(body: dict, request: Request):
        state.count += 1
        state.keys.add(request.headers.get("authorization"))
        if fault := state.fault(state.count):
            return Response(f"no {KEY}", fault) if isinstance(fault, int) else fault
        lines = [{token: {"logprob": -2}} for token in body["prompt"][1:]]
        return {"choices": [{"prompt_logprobs": [None, *lines]}]}

    with serving(app) as address:
        state.words = (*ALONE, f"objective.teacher_model=http://{address}/v1")
        yield state


def test_a_server_that_is_away_is_waited_for_and_one_that_refuses_gives_null(project, server):
    server.fault = lambda count: 400 if count == 3 else 503 if 5 <= count < 19 else None
    shown = project.train(*server.words, f"teacher.api_key={KEY}")

    assert "Replacing the teacher" in shown
    assert project.sql(
        "SELECT s.error IS NULL, s.logprob / completion_tokens, trained_count, count(*) "
        "FROM teacher_scores s JOIN trajectories USING (trajectory_id) GROUP BY 1, 2, 3 ORDER BY 1"
    ) == [(0, None, 0, 1), (1, -2, 1, 12)]
    assert "Every check holds" in project.run("verify")
    assert server.keys == {f"Bearer {KEY}"}
    assert KEY not in shown
    assert not any(KEY.encode() in file.read_bytes() for file in Path("runs/toy").glob("*.*"))


def test_a_server_that_cannot_teach_is_refused_at_the_start(project, server):
    def refusal(suffix=""):
        return project.refusal("train", "toy.yaml", *server.words[:-1], server.words[-1] + suffix)

    assert "the server has big, not small" in refusal("#small")
    assert "give its key as teacher.api_key" in refusal("?key=1")
    server.fault = lambda _: {"choices": [{"text": "Hello"}]}
    assert "lacks vLLM's `prompt_logprobs`" in refusal()
    server.shift = 1
    assert "big has another tokenizer than the policy" in refusal()
