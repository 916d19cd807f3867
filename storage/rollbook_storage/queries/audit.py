"""What `rollbook verify` does: checking a run's rows and blobs against what must always hold.

The checks that a query can make are in `audit_sql`. Those here read what is stored: the payload of
every trajectory, and every blob.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Self

import numpy as np
import sqlalchemy as sa

from rollbook_core.errors import BadBlobError, StoreError
from rollbook_core.types import Row, Trajectory
from rollbook_storage import trajectory_format
from rollbook_storage.blobs import Blobs
from rollbook_storage.db.bulk import batched
from rollbook_storage.db.columns import DbRow
from rollbook_storage.db.schema import groups, metadata, payloads, trajectories, versions
from rollbook_storage.queries import audit_sql
from rollbook_storage.runs.retention import pruned_parts
from rollbook_storage.store import Run
from rollbook_storage.weights.versions import scratch_folder

_GROUPS_PER_PAGE = 64
_ROUNDING = 1e-3  # by which a log-prob may be above 0
_EXAMPLES = 5


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    claim: str
    violations: int
    examples: list[str]

    @classmethod
    def of(cls, check: str, claim: str, cases: Iterable[str]) -> Self:
        rest = iter(cases)
        examples = list(islice(rest, _EXAMPLES))
        return cls(check, claim, len(examples) + sum(1 for _ in rest), examples)


def audit(run: Run, *, blobs: bool = True) -> Iterator[Finding]:
    """Yield a finding for each check, with no violations if it holds. The run may be live."""
    _refresh_statistics(run)
    yield from check_rows(run)
    finding, pictures = _check_payloads(run)
    yield finding
    if blobs:
        yield _check_blobs(run, pictures)


def check_rows(run: Run) -> Iterator[Finding]:
    config = run.row().config
    # Steps of the first releases recorded no limits of their own, and no migration can know them.
    limits = {
        "max_staleness": config.get("sampler", {}).get("max_staleness"),
        "max_trained_count": config.get("objective", {}).get("max_trained_count"),
        "max_logprob_gap": config.get("learner", {}).get("max_logprob_gap"),
    }
    for name, (claim, query) in audit_sql.CHECKS.items():
        with _read_by_keys(run) as db:
            cases = db.scalars(sa.text(audit_sql.HISTORY + query), {"run": run.id, **limits})
            finding = Finding.of(name, claim, cases)
        yield finding


def _refresh_statistics(run: Run) -> None:
    """Postgres joins every row with every other in a table that it last saw empty."""
    if run.store.database.is_embedded:
        return
    keys = []
    for table in metadata.sorted_tables:
        names = [column.name for column in table.c if column.primary_key or column.foreign_keys]
        keys.append(f"{table.name} ({', '.join(names)})")
    with run.read() as db:
        if not db.scalar(sa.select(sa.func.pg_is_in_recovery())):
            db.exec_driver_sql(f"ANALYZE (SKIP_LOCKED) {', '.join(keys)}")


@contextmanager
def _read_by_keys(run: Run) -> Iterator[sa.Connection]:
    """Postgres scans a table whole for every lookup if it takes the table for small."""
    with run.read() as db:
        if not run.store.database.is_embedded:
            db.exec_driver_sql("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
        yield db


def _check_payloads(run: Run) -> tuple[Finding, set[str]]:
    """Also return the pictures that they show."""
    pictures: set[str] = set()
    may_be_gone = "tokens" in pruned_parts(run)

    def cases() -> Iterator[str]:
        for stored in _stored_trajectories(run):
            if stored.data is None and may_be_gone:
                continue
            try:
                record = trajectory_format.decode(stored.data or b"")
            except StoreError as error:
                yield f"trajectory {stored.id}: {error}"
                continue
            except (ValueError, KeyError, TypeError, IndexError):
                yield f"trajectory {stored.id} has no record that can be read"
                continue
            pictures.update(picture.digest for picture in record.pictures)
            if fault := _fault(record, stored):
                yield f"trajectory {stored.id} {fault}"

    claim = "Every trajectory has its token ids, with a log-prob and a version for each sampled one"
    return Finding.of("tokens", claim, cases()), pictures


def _check_blobs(run: Run, pictures: set[str]) -> Finding:
    gone = pruned_parts(run)
    weights = {} if "weights" in gone else _weights(run)
    pictures = set() if "pictures" in gone else pictures

    def cases() -> Iterator[str]:
        for digest, name in weights.items():
            # A live run may have cleaned it up meanwhile.
            if (fault := _unreadable(run, run.blobs, name, digest)) and digest in _weights(run):
                yield fault
        found = (_unreadable(run, run.media, "picture", digest) for digest in sorted(pictures))
        yield from filter(None, found)

    return Finding.of("blobs", "Every kept weight file and picture is whole", cases())


def _stored_trajectories(run: Run) -> Iterator[DbRow]:
    """Go by pages of groups: for a page of the run's trajectories, all would have to be sorted."""
    with run.read() as db:
        ids = sorted(db.scalars(sa.select(groups.c.id).filter_by(run_id=run.id)))
    columns = trajectories.c["id", "policy_version", "prompt_tokens", "completion_tokens"]
    # Subqueries, as a join lets the planner read a whole table for every page.
    newest = sa.select(groups.c.newest_version).where(groups.c.id == trajectories.c.group_id)
    data = sa.select(payloads.c.data).where(payloads.c.trajectory_id == trajectories.c.id)
    query = sa.select(*columns, newest.label("newest_version"), data.label("data"))
    for some in batched(ids, _GROUPS_PER_PAGE):
        with _read_by_keys(run) as db:
            page = db.execute(query.where(trajectories.c.group_id.in_(some))).all()
        yield from sorted(page, key=lambda stored: stored.id)


def _fault(record: Trajectory, stored: DbRow) -> str | None:
    if (record.prompt_tokens, record.completion_tokens) != (
        stored.prompt_tokens,
        stored.completion_tokens,
    ):
        return "has other token counts than its row"
    oldest, newest = min(record.versions, default=None), max(record.versions, default=0)
    if oldest != stored.policy_version or newest > (stored.newest_version or 0):
        return "has other versions than its row"
    if not all(map(_spans_fit, record.rows)):
        return "has a span outside its tokens"
    sampled = [span.logprobs for row in record.rows for span in row.spans]
    if record.origin == "policy" and not all(np.all(each <= _ROUNDING) for each in sampled):
        return "has a log-prob that is not one"
    return None


def _spans_fit(row: Row) -> bool:
    edges = [0, *(edge for span in row.spans for edge in (span.start, span.stop)), len(row.tokens)]
    return all(before <= after for before, after in pairwise(edges))


def _weights(run: Run) -> dict[str, str]:
    query = sa.select(versions.c.version, versions.c.files, versions.c.checkpoint)
    with _read_by_keys(run) as db:
        kept = db.execute(query.filter_by(run_id=run.id, abandoned=False)).all()
    return {
        digest: f"version {number}/{name}"
        for number, *manifests in kept
        for manifest in manifests
        for name, digest in (manifest or {}).items()
    }


def _unreadable(run: Run, blobs: Blobs, name: str, digest: str) -> str | None:
    with scratch_folder(run) as folder:
        try:
            blobs.get_folder({name: digest}, folder)
        except BadBlobError as error:
            return str(error)
    return None
