"""A call that hangs or kills its process fails alone, and no process is left behind."""

import subprocess
import sys

import psutil

from rollbook_rewarder.reward import Request
from tests.rewarder.support import (
    outcomes,
    scorer_of,
    task_of,
    until,
)

STUCK = """
    import os, pathlib, subprocess, sys
    def f(completion, note):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        pathlib.Path(note + "~").write_text(f"{os.getpid()} {helper.pid}")
        os.rename(note + "~", note)
        return 9**9**9**9
"""


def have_ended(note):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(ended(int(pid)) for pid in note.read_text().split())


def test_a_column_that_cannot_be_sent_is_a_failure(plugin):
    with scorer_of(plugin("def f(**columns): return 1")) as scorer:
        assert "cannot be sent" in outcomes(scorer, ["a"], stream=(n for n in [1]))[0]


def test_async_calls_run_together_and_a_late_one_fails_alone(plugin):
    name = plugin("""
        import asyncio
        meeting = asyncio.Barrier(3)
        async def f(completion):
            await (asyncio.sleep(600) if completion == "late" else meeting.wait())
            return 1
    """)
    with scorer_of({"name": name, "timeout": 0.5}, processes=1) as scorer:
        found = outcomes(scorer, ["a", "late", "b", "c"])
    assert found == [1, "TimeoutError: no result in 0.5 s", 1, 1]


def test_a_call_that_kills_a_shared_process_fails_alone(plugin):
    name = plugin("import os\nasync def f(completion): return completion == 'a' or os._exit(1)")
    with scorer_of(name, processes=1) as scorer:
        assert outcomes(scorer, ["a", "b", "a"]) == [1, "its process died (exit code 1)", 1]


def test_stuck_processes_are_killed_and_the_other_answers_are_scored(plugin):
    name = plugin("def f(completion): return eval(completion.replace('^', '**')) == 4")
    before = set(psutil.Process().children())
    with scorer_of({"name": name, "timeout": 1}, processes=2) as scorer:
        found = outcomes(scorer, ["9^9^9^9"] * 2 + ["2^2"] * 20)
    assert found == ["no result in 1 s; its process was killed"] * 2 + [1] * 20
    assert set(psutil.Process().children()) <= before


def test_closing_ends_a_stuck_call_and_what_it_started(plugin, tmp_path):
    note = tmp_path / "pids"
    with scorer_of(plugin(STUCK)) as scorer:
        result = scorer.submit(Request(task_of(note=str(note)), ["a"]))
        until(note.exists)
    assert result.cancelled()
    assert until(lambda: have_ended(note))


def test_no_process_outlives_a_killed_parent(plugin, tmp_path):
    note = tmp_path / "pids"
    code = f"""if True:
        from rollbook_rewarder.scorer import Request, RewardSettings, Scorer, Task
        with Scorer([RewardSettings(name={plugin(STUCK)!r})]) as scorer:
            scorer.score(Request(Task("", "", None, {{"note": {str(note)!r}}}), ["a"]))"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            until(note.exists)
        finally:
            parent.kill()
    assert until(lambda: have_ended(note))
