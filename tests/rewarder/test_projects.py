"""Reward files that are part of a package, or read data files."""

import os
import subprocess
import sys

import pytest

from rollbook_core.plugins.data_files import read_by
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import entries, scorer_of
from tests.rewarder.test_functions import outcomes


def version(name):
    return task_checker(entries(name)).versions[name]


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


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(): return json.load(open('a.json'))", ["a.json"]),
        ("D = Path(__file__).parent / 'data'\ndef f(): (D / 'b.csv').read_text()", ["b.csv"]),
        ("def f(): pd.read_csv(os.path.join(HERE, 'data', 'b.csv'))", ["b.csv"]),
        ("def f(): open(f'{HERE}/data/b.csv', 'rb')", ["b.csv"]),
        ("def get(p): return Path(p).open()\ndef f(): get('a.json')", ["a.json"]),
        ("class A:\n  def f(self, table): self.p = table\n  def g(self): open(self.p)", ["a.json"]),
        ("def f(): ConfigParser().read('a.json')", ["a.json"]),
        ("def f(name): open(f'data/{name}.csv')", ["b.csv"]),
        ("def f(name): open(f'data/{name}.csv'); open(name, 'w')", []),
        ("def f(): subprocess.run(['python', 'check.py'])", ["check.py"]),
        ("def f(): runpy.run_path(HERE / 'data' / 'rules.py')", ["rules.py"]),
        ("def f(code): Path('check.py').write_text(code); run(['python', 'check.py'])", []),
        ("def f(): open('a.json'); open('log.txt', 'a')", ["a.json"]),
        ("C = 'a.json'\ndef f(): open(C); Path(C).write_text('')", []),
        ("def f(): open('a.json'); Path('a.json').open(mode='w')", []),
        ("def f(): FileHandler('log.txt'); open('.env'); open('absent'); open('a\\0')", []),
    ],
)
def test_data_files_are_those_that_the_code_reads_and_does_not_write(
    plugin, tmp_path, source, expected
):
    for file in ("a.json", "data/b.csv", "log.txt", ".env", "check.py", "data/rules.py"):
        plugin("1", file)
    found = read_by({tmp_path / "r.py": source.encode()}, [], {"table": "a.json"})
    assert [file.name for file in found] == expected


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
        from rollbook_core import scripts
        from rollbook_rewarder.scorer import Request, RewardSettings, Scorer, Task
        def size(text): return len(text)
        def f(completion):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(size, [completion])
        with scripts.carrying(["mine.py:f"]), Scorer([RewardSettings(name="mine.py:f")]) as scorer:
            print(scorer.score(Request(Task("", ""), ["ab"]))[0].reward)
    """)
    command = [sys.executable, "mine.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["2.0"], done.stderr
