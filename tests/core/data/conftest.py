import json

import pytest

from rollbook_core.data import DataSettings, read_tasks


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or a list of rows as JSONL, and return the path as text."""

    def write(content, name="tasks.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def read():
    def read(source, split="train", seed=0, skipped=None, **options):
        return list(read_tasks(DataSettings(train=source, **options), split, seed, skipped=skipped))

    return read
