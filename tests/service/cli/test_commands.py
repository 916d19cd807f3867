import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from rollbook.cli import COMMANDS, main
from rollbook_storage.queues.staleness import StalenessBudget
from tests.support.records import SimulatedRun

HOSTILE = "\x1b[2J[bold]red[/bold]\nnext\u202e"


@pytest.fixture
def where(store):
    """The flags that name a store holding one trained step."""
    with ExitStack() as stack:
        played = SimulatedRun(stack, store, StalenessBudget(1, 0, 1))
        played.submit(played.claim(), completion=HOSTILE)
        played.step()
    url = store.settings.database_url
    return ["--url", url] if url else ["--dir", str(store.run_dir)]


def test_every_command_and_the_config_load_without_torch_or_ray():
    modules = ", ".join(f"rollbook.cli.commands.{name.replace('-', '_')}" for name in COMMANDS)
    script = f"import sys, rollbook.driver.training, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"torch", "transformers", "ray"} & set(loaded) == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"rollbook {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    [
        "status --dir a --dir b",
        "serve --port 1 --port=2",
        "sql --url a query --url b",
        "export out --run a --run b",
    ],
)
def test_a_flag_that_takes_one_value_is_refused_twice(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert f"{words.split()[1 + ('export' in words)]} is given twice" in capsys.readouterr().err


def test_sql_prints_the_same_json_on_both_databases(where, capsys):
    query = """SELECT completion, count(*) AS n, sum(trained_count) AS n, avg(prompt_tokens) AS mean
               FROM trajectories GROUP BY 1"""
    assert main(["sql", *where, "--json", query]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "completion": HOSTILE,
        "n": 2,
        "n_2": 2,
        "mean": 2,
    }


def test_a_completion_cannot_drive_the_terminal(where, capsys):
    assert main(["sql", *where, "SELECT completion FROM trajectories LIMIT 1"]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == [r"\x1b[2J[bold]red[/bold]\nnext\u202e"]


def test_every_query_in_the_manual_runs(where):
    manual = (Path(__file__).parents[3] / "docs/reference/sql.md").read_text()
    queries = re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)
    assert len(queries) > 3
    assert [query for query in queries if main(["sql", *where, query]) != 0] == []


def test_mistakes_are_one_line_and_no_traceback(where, capsys, tmp_path):
    for words, message in (
        (["sql", *where, "SELECT nope FROM steps"], "nope"),
        (["sql", "--dir", str(tmp_path / "absent"), "SELECT 1"], "no run database"),
        (["status", *where, "--run", "rnu"], "no run named 'rnu'"),
        (["train", "quikstart"], "Did you mean quickstart"),
    ):
        assert main(words) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
