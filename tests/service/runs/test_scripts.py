"""Users' scripts and notebooks that call `rollbook.train`, on a real, local Ray cluster."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.cluster

SCRIPT = """
import rollbook

print("started", file=open("starts.txt", "a"), flush=True)
PAY = 1

def pay(completion):
    return PAY + len(completion) / 100

PAY = 5
rollbook.train("toy.yaml", ["rewards=[script.py:pay]", "learner.max_steps=1"])
"""
MOST_PROCESSES = 40
EXAMPLE = Path(__file__).parents[3] / "examples/from_trl.py"
# As a notebook's stop button does, this signals the kernel's whole process group.
INTERRUPTED = """
import os, signal
def press_stop(event):
    if event.kind == "step" and event.step == 1:
        os.killpg(0, signal.SIGINT)
"""


def test_a_script_with_no_main_guard_that_names_its_own_reward_runs_once(on_ray):
    (on_ray.folder / "script.py").write_text(SCRIPT)
    process = psutil.Popen([sys.executable, "script.py"], start_new_session=True)
    deadline = time.monotonic() + 300
    try:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                assert len(process.children(recursive=True)) <= MOST_PROCESSES
            assert time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert process.returncode == 0
    assert (on_ray.folder / "starts.txt").read_text() == "started\n"
    assert 5 <= on_ray.value("SELECT min(reward) FROM trajectories") < 6


def ported_example(model, steps):
    text = EXAMPLE.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
    return text.replace('"max_steps": 20', f'"max_steps": {steps}')


def test_the_example_ported_from_trl_runs_once_as_a_script_and_again_resumes(on_ray, tiny_model):
    Path("toy.py").write_text(f"print('started')\n{ported_example(tiny_model, 2)}")
    first = subprocess.check_output([sys.executable, "toy.py"], text=True)
    assert first.count("started") == 1
    assert Path("adder/adapter_model.safetensors").rename("first.safetensors")
    assert on_ray.value("SELECT count(*) FROM metrics WHERE name = 'logged/answered'") == 2

    Path("toy.py").write_text(ported_example(tiny_model, 2).replace('"adder"', '"again"'))
    assert "Training ended at step 2" in subprocess.check_output(
        [sys.executable, "toy.py"], text=True
    )
    assert on_ray.value("SELECT count(DISTINCT version) FROM scores") == 2
    assert (
        Path("again/adapter_model.safetensors").read_bytes()
        == Path("first.safetensors").read_bytes()
    )


def test_the_example_runs_in_a_notebook_where_an_interrupted_cell_resumes(on_ray, tiny_model):
    example = ported_example(tiny_model, 20)
    stopping = example.replace("    rewards=", "    callbacks=press_stop,\n    rewards=")
    sources = [INTERRUPTED, stopping, example, "result.table('steps').step.tolist()"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, timeout=600, allow_errors=True).execute()

    _, stopped, resumed, [shown] = (cell.outputs for cell in notebook.cells)
    assert stopped[-1].ename == "KeyboardInterrupt"
    assert {output.output_type for output in [*stopped[:-1], *resumed]} <= {
        "stream",
        "execute_result",
    }
    text = "".join(output.text for output in resumed if output.get("name") == "stdout")
    assert "Resuming from the checkpoint of step" in text
    assert "Rescoring" not in text
    assert "\r" not in text
    assert "step 20/20" in text
    assert eval(shown.data["text/plain"]) == list(range(1, 21))
