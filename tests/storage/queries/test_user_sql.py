"""A user's SQL can only read."""

import pytest

from rollbook_core.errors import ConfigError
from tests.support.records import query


def test_a_query_cannot_write(store, tmp_path):
    store.ensure_run("kept")
    for statement in (
        "DELETE FROM rb_versions",
        "DROP VIEW runs",
        "SELECT 1; DELETE FROM rb_versions",
        "COMMIT; DELETE FROM rb_versions",
        "WITH gone AS (DELETE FROM rb_versions RETURNING *) SELECT * FROM gone",
        "PRAGMA query_only = OFF",
        f"VACUUM INTO '{tmp_path}/copy.db'",
        f"ATTACH '{tmp_path}/copy.db' AS other",
    ):
        with pytest.raises(ConfigError, match="read-only"):
            query(store, statement)
    assert query(store, "SELECT run, step FROM runs WHERE run LIKE 'k%' AND ':x' <> '';") == [
        ("kept", 0)
    ]
    assert not (tmp_path / "copy.db").exists()
