"""A score belongs to its own rollout, and a version to the code that gave the score."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from rollbook_core.plugins.data_files import source_fingerprint
from rollbook_rewarder.reward import version_of
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import entries, scorer_of
from tests.rewarder.test_functions import outcomes

RUNS_CODE = """
    import os, sys
    home = os.getcwd()
    {kind} f(completion):
        print("scoring")
        sys.stderr.write("")
        assert sys.stdin.read() == "" and os.getcwd() == home
        exec(completion, dict(os=os, sys=sys))
        return len(completion)
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_forks_and_streams_do_not_reach_the_next_score(plugin, kind):
    harmless = [
        "os.fork()",
        "os.fork(); os.fork()",
        "assert os.waitpid(os.fork() or sys.exit(3), 0)[1] == 3 << 8",
        "sys.stdout.close(); sys.stdin.close(); sys.stderr = None",
        "os.write(1, bytes(64)); os.write(2, b'.')",
    ]
    if kind == "def":  # async calls overlap, so they share descriptors and the folder
        harmless += ["os.closerange(0, 64)", "os.chdir('/')"]
    completions = [text + " " * n for n, each in enumerate(harmless) for text in (each, "pass")]
    with scorer_of(plugin(RUNS_CODE.format(kind=kind)), processes=1) as scorer:
        assert outcomes(scorer, completions * 2) == [len(text) for text in completions] * 2


def test_a_call_that_ends_or_garbles_its_process_fails_alone(plugin):
    completions = [
        "os.fork() and os._exit(5)",
        "pass",
        "os.write(200, bytes(64))",
        "pass ",
        "exit()",
        "",
    ]
    with scorer_of(plugin(RUNS_CODE.format(kind="def")), processes=1) as scorer:
        found = outcomes(scorer, completions)
    assert found[1::2] == [4, 5, 0]
    assert all(isinstance(error, str) for error in found[::2])


CAPTURES = """
    import asyncio, contextlib, io, os, tempfile, time

    def in_a_thread(text):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            time.sleep(0.01)
            print(text, end="")
        return len(out.getvalue())

    async def thread(completion):
        return await asyncio.to_thread(in_a_thread, completion)

    async def stream(completion):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            await asyncio.sleep(0)
            print(completion, end="")
        return len(out.getvalue())

    async def descriptor(completion):
        with tempfile.TemporaryFile() as out:
            os.dup2(out.fileno(), 1)
            await asyncio.sleep(0)
            os.write(1, completion.encode())
            return os.fstat(out.fileno()).st_size

    async def folder(completion):
        with tempfile.TemporaryDirectory() as own:
            os.chdir(own)
            await asyncio.sleep(0)
            os.mkdir(completion)
            return len("".join(os.listdir(own)))
"""


@pytest.mark.parametrize("function", ["thread", "stream", "descriptor", "folder"])
def test_async_calls_never_get_each_others_streams_or_folder(plugin, function):
    with scorer_of(plugin(CAPTURES)[:-1] + function, processes=1) as scorer:
        for _ in range(2):
            assert outcomes(scorer, ["a", "bb", "cccc"]) == [1, 2, 4]


def test_code_left_running_in_a_thread_cannot_print_into_the_next_score(plugin):
    name = plugin("""
        import contextlib, io, threading, time
        def f(completion):
            with contextlib.redirect_stdout(io.StringIO()) as out:
                run = threading.Thread(target=exec, args=(completion, {"time": time}), daemon=True)
                run.start()
                run.join(0.5)
            return -1 if run.is_alive() else len(out.getvalue())
    """)
    completions = ["while True: print(1); time.sleep(0.001)", "time.sleep(0.02); print(7)"]
    with scorer_of(name, processes=1) as scorer:
        assert outcomes(scorer, completions) == [-1, 2]


def test_a_function_may_use_multiprocessing(plugin):
    name = plugin("""
        import multiprocessing
        def size(text): return len(text)
        def f(completion):
            with multiprocessing.get_context(completion).Pool(1) as pool:
                return pool.apply(size, [completion])
    """)
    with scorer_of(name, processes=1) as scorer:
        assert outcomes(scorer, ["fork", "spawn", "fork"]) == [4, 5, 4]


def test_what_a_call_does_to_its_arguments_stays_with_it(plugin):
    name = plugin("""
        async def f(completion, tests, spare): return tests.pop() + spare.pop()
        def g(completions, tests, spare): return [each.pop() + len(spare) for each in tests]
    """)
    rewards = [{"name": name[:-1] + each, "options": {"spare": [1]}} for each in "fg"]
    with scorer_of(*rewards, processes=1) as scorer:
        for _ in range(2):
            assert outcomes(scorer, ["a", "b", "c"], tests=[1, 2]) == [6] * 3


def test_an_error_quotes_no_option(plugin):
    name = plugin("def f(completion, service): return service['word'] * 2")
    options = {"service": {"word": "open\\sesame-0123456789-0123456789"}}
    with scorer_of({"name": name, "options": options}) as scorer:
        assert outcomes(scorer, ["a"]) == ["returned '******', not a number"]


def test_two_files_each_get_their_own_neighbour(plugin):
    plugin("K = 1", "a/neighbour.py")
    plugin("K = 10", "b/neighbour.py")
    source = "from neighbour import K\ndef f(completion): return K"
    with scorer_of(plugin(source, "a/r.py"), plugin(source, "b/r.py"), processes=1) as scorer:
        assert outcomes(scorer, ["a"]) == [11]


PROJECT = {
    "reward.py": """
        import importlib, json, numpy
        import first
        def f(completion):
            from package.inner import late
            return importlib.import_module(f"graders.{completion}").K
    """,
    "first.py": "import second",
    "second.py": "import first",
    "package/__init__.py": "K = 1",
    "package/inner/late.py": "from ..sibling import K",
    "package/sibling.py": "K = 1",
    "graders/one.py": "K = 1",
}


def test_the_fingerprint_follows_every_import_from_the_project(plugin, tmp_path):
    for file, source in PROJECT.items():
        plugin(source, f"here/{file}")
    name = f"{tmp_path}/here/reward.py:f"
    seen = [source_fingerprint(name)]
    plugin("K = 2", "here/unused.py")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert source_fingerprint(name.replace("/here/", "/there/")) == seen[0]
    for file, source in PROJECT.items():
        plugin(dedent(source) + "\n# edited", f"here/{file}")
        seen.append(source_fingerprint(name))
    assert len(set(seen)) == len(seen)


def test_the_version_follows_files_that_are_found_only_by_running(plugin):
    name = plugin("""
        import pathlib, runpy, sys
        here = pathlib.Path(__file__).parent
        sys.path.insert(0, str(here / "lib"))
        scale = runpy.run_path(str(here / "scale.py"))
        def f(completion): import late
    """)
    seen = set()
    plugin("K = 0", "lib/late.py")
    for file in ("scale.py", "lib/late.py", "scale.py"):
        plugin(f"K = {len(seen) + 1}", file)
        seen.add(task_checker(entries(name)).versions[name])
    assert len(seen) == 3


def test_a_file_with_no_imports_of_its_own_keeps_the_version_that_runs_have_stored(plugin):
    source = "import json, yaml, rollbook\ndef f(completion): return 1\n"
    digest = hashlib.sha256(source.encode() * 2).hexdigest()
    name = plugin(source)
    assert task_checker(entries(name)).versions == {name: version_of(digest, "f", {}, None)}


def test_a_helper_that_is_edited_before_its_first_import_gives_no_score(plugin):
    plugin("K = 1", "late.py")
    with scorer_of(plugin("def f(completion): import late; return late.K"), processes=1) as scorer:
        plugin("K = 22", "late.py")
        assert "have changed" in outcomes(scorer, ["a"])[0]


def test_importing_a_script_stops_where_it_would_start_a_run(plugin, tmp_path):
    name = plugin(f"""
        import rollbook
        def f(completion): return 7
        try:
            rollbook.train("absent.yaml")
        except Exception:
            pass
        open({str(tmp_path / "after")!r}, "w")
    """)
    with scorer_of(name) as scorer:
        assert outcomes(scorer, ["a"]) == [7]
    assert not (tmp_path / "after").exists()


def test_a_running_script_sends_its_functions_with_their_present_globals(plugin, tmp_path):
    name = plugin("""
        from rollbook_core import scripts
        from rollbook_rewarder.scorer import Request, RewardSettings, Scorer, Task
        print("started", file=open("log", "a"))
        def f(completion): return scale * len(completion)
        for scale, name in [(1, "mine.py:f"), (2, "mine:f"), (3, "__main__:f")]:
            with scripts.carrying([name]), Scorer([RewardSettings(name=name)]) as scorer:
                [verdict] = scorer.score(Request(Task("", ""), ["ab"]))
                print(verdict.reward, *scorer.versions.values())
    """)
    command = [sys.executable, "mine.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    digest = hashlib.sha256(Path(name[:-2]).read_bytes() * 2).hexdigest()
    version = version_of(digest, "f", {}, None)
    assert done.stdout.split() == ["2.0", version, "4.0", version, "6.0", version], done.stderr
    assert (tmp_path / "log").read_text() == "started\n"
