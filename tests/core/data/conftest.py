import pytest

from rollbook_core.data import DataSettings, read_tasks


@pytest.fixture
def read():
    def read(source, split="train", seed=0, skipped=None, **options):
        return list(read_tasks(DataSettings(train=source, **options), split, seed, skipped=skipped))

    return read
