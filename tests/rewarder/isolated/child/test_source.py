"""How a user's file is loaded, and a version that belongs to the code which gave the score."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rollbook_rewarder.reward import version_of
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import (
    entries,
    outcomes,
    scorer_of,
    verdicts,
)


def version(name):
    return task_checker(entries(name)).versions[name]


def test_the_version_follows_source_and_options_but_not_the_folder(plugin):
    def version(source, file="mine.py", **entry):
        with scorer_of({"name": plugin(source, file)} | entry) as scorer:
            return verdicts(scorer, ["a"])[0].scores[0].version

    source = "K = 1\ndef f(completion, scale=1): return K\n"
    first = version(source)
    assert version(source.replace("\n", "\r\n"), "elsewhere/mine.py", weight=2) == first
    assert version(source.replace("K = 1", "K = 22")) != first
    assert version(source, options={"scale": 2}) != first
    assert version(source, version="v2") == "v2"


def test_an_edited_file_is_never_scored_under_the_old_version(plugin):
    name = plugin("import os\ndef f(completion): os._exit(1)")
    with scorer_of(name, processes=1) as scorer:
        plugin("def f(completion): return 1")
        assert "have changed" in outcomes(scorer, ["a", "b"])[1]


def test_two_files_each_get_their_own_neighbour(plugin):
    plugin("K = 1", "a/neighbour.py")
    plugin("K = 10", "b/neighbour.py")
    source = "from neighbour import K\ndef f(completion): return K"
    with scorer_of(plugin(source, "a/r.py"), plugin(source, "b/r.py"), processes=1) as scorer:
        assert outcomes(scorer, ["a"]) == [11]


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
        from rollbook_core.plugins import scripts
        from rollbook_rewarder.scorer import Request, RewardSettings, Scorer, Task
        print("started", file=open("log", "a"))
        def f(completion): return scale * len(completion)
        for scale, name in [(1, "mine.py:f"), (2, "mine:f"), (3, "__main__:f")]:
            with scripts.carrying({"rewards": name}), Scorer([RewardSettings(name=name)]) as scorer:
                [verdict] = scorer.score(Request(Task("", ""), ["ab"]))
                print(verdict.reward, *scorer.versions.values())
    """)
    command = [sys.executable, "mine.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    digest = hashlib.sha256(Path(name[:-2]).read_bytes() * 2).hexdigest()
    version = version_of(digest, "f", {}, None)
    assert done.stdout.split() == ["2.0", version, "4.0", version, "6.0", version], done.stderr
    assert (tmp_path / "log").read_text() == "started\n"


@pytest.mark.parametrize("package", ["graders", "json", "my-graders"])
def test_a_file_in_a_package_may_import_its_relatives(plugin, package):
    plugin("K = 1", f"{package}/__init__.py")
    plugin("K = 10", f"{package}/common.py")
    plugin("from ..common import K", f"{package}/inner/__init__.py")
    source = "from . import K\ndef f(completion):\n    from .. import K as k\n    return K + k"
    name = plugin(source, f"{package}/inner/reward.py")
    with scorer_of(name, processes=1) as scorer:
        assert outcomes(scorer, ["a"]) == [11]
        plugin("K = 200", f"{package}/common.py")
        assert version(name) != scorer.versions[name]


def test_relative_imports_need_no_init_file_and_reach_spawned_processes(plugin):
    plugin("def size(text): return len(text)", "sizes.py")
    name = plugin("""
        import multiprocessing
        from .sizes import size
        def f(completion):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(size, [completion])
    """)
    with scorer_of(name, processes=1) as scorer:
        assert outcomes(scorer, ["abc"]) == [3]


def test_the_version_follows_data_files_and_an_edit_while_scoring_gives_no_score(plugin, tmp_path):
    plugin("1", "parts/early.txt")
    plugin("10", "late.txt")
    name = plugin("""
        from pathlib import Path
        here = Path(__file__).parent
        early = sum(int(file.read_text()) for file in here.glob("parts/*"))
        def f(completion): return early + int((here / "late.txt").read_text())
    """)
    with scorer_of(name, processes=1) as scorer:
        os.utime(tmp_path / "late.txt", (1, 1))
        assert outcomes(scorer, ["a"]) == [11]
        plugin("20", "late.txt")
        assert "have changed" in outcomes(scorer, ["a"])[0]
        seen = {scorer.versions[name], version(name)}
    plugin("2", "parts/early.txt")
    assert len(seen | {version(name)}) == 3


def test_the_version_follows_a_folder_that_joins_the_import_path_in_a_call(plugin):
    plugin("K = 1", "lib/late.py")
    name = plugin("""
        import os, sys
        def f(completion):
            sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
            import late
            return late.K
    """)
    before = version(name)
    plugin("K = 20", "lib/late.py")
    assert version(name) != before


def test_a_scripts_function_may_give_its_helpers_to_forked_processes(plugin, tmp_path):
    plugin("""
        import multiprocessing
        from rollbook_core.plugins import scripts
        from rollbook_rewarder.scorer import Request, RewardSettings, Scorer, Task
        def size(text): return len(text)
        def f(completion):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(size, [completion])
        name = "mine.py:f"
        with scripts.carrying({"rewards": name}), Scorer([RewardSettings(name=name)]) as scorer:
            print(scorer.score(Request(Task("", ""), ["ab"]))[0].reward)
    """)
    command = [sys.executable, "mine.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["2.0"], done.stderr
