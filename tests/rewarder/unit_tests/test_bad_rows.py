import json

import pytest

from rollbook.config import Config
from rollbook.preflight import datasets
from rollbook_core.errors import DataError
from tests.support.sandboxes import needs_bubblewrap

pytestmark = needs_bubblewrap


def test_rows_without_usable_tests_are_skipped_only_when_asked(scorer, tmp_path):
    tests = ["", json.dumps({"inputs": ["1"], "outputs": ["2"]}), '{"inputs": [], "outputs": []}']
    rows = [{"question": f"Task {n}", "input_output": each} for n, each in enumerate(tests)]
    (path := tmp_path / "apps.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def config_with(**data):
        sections = {
            "run": {"name": "apps"},
            "model": {"name": "unused"},
            "rewards": [{"name": "unit_tests"}],
        }
        return Config.model_validate(sections | {"data": {"train": str(path), **data}})

    with pytest.raises(DataError, match=r"line 1: unit_tests finds no tests"):
        datasets.scan(config_with(), "train", scorer.check)
    config = config_with(skip_bad_rows=True)
    dataset = datasets.scan(config, "train", scorer.check)
    assert (dataset.size, dataset.skipped) == (1, {"no tests that unit_tests can run": 2})
    [task] = datasets.tasks_of(None, config, config.model, dataset, print)
    assert task.where.endswith("line 2")
