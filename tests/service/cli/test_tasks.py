import argparse
import json
from pathlib import Path

import pytest

from rollbook.cli.commands import tasks as command
from rollbook_core.errors import ConfigError, DataError

EXAMPLES = Path(__file__).parents[3] / "examples/tasks"


@pytest.fixture
def show(capsys):
    def show(*words):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        assert command.run(parser.parse_args(map(str, words))) == 0
        out, err = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()], err

    return show


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.*")), ids=lambda path: path.name)
def test_the_output_is_a_task_file_with_the_same_tasks(show, write, example):
    rows, summary = show(example)
    assert summary.startswith(f"{len(rows)} tasks, ")
    assert show(write(rows))[0] == rows


def test_flags_reach_the_reader(show, write):
    file = write("Title\nText;Gold\nx;1\n;2\ny;3\nz;4\n", "a.csv")
    flags = ["--column", "prompt=text", "--column", "answer=gold", "--skip-bad-rows"]
    rows, report = show(file, *flags, "--order-by=-Gold", "--limit", 2)
    assert [(row["prompt"], row["answer"]) for row in rows] == [("z", "4"), ("y", "3")]
    assert report.startswith("2 tasks, CSV (semicolons): prompt from Text, answer from Gold.\n")
    assert f"Skipped 1 row like {file}, line 4: the prompt is empty" in report


def test_missing_media_is_reported_or_refused(show):
    assert "Media is missing for 2 tasks" in show(EXAMPLES / "grounding.json")[1]
    with pytest.raises(DataError, match="video file is missing"):
        show(EXAMPLES / "grounding.json", "--check-media")


@pytest.mark.parametrize(
    "flag", ["--column=text", "--column=promt=x", "--limit=0", "--split=eval", "--prompt-type=v9"]
)
def test_a_bad_flag_is_a_config_error(show, flag):
    with pytest.raises(ConfigError):
        show(EXAMPLES / "questions.csv", flag)
