"""Checking a run's rows and blobs against what must always hold."""

from collections.abc import Iterator

from rollbook_storage.queries.audit import contents, rows
from rollbook_storage.queries.audit.finding import Finding
from rollbook_storage.store import Run

__all__ = ["Finding", "audit"]


def audit(run: Run, *, blobs: bool = True) -> Iterator[Finding]:
    """Yield a finding for each check, with no cases if it holds. The run may be live."""
    yield from rows.check(run)
    records, pictures = contents.check_payloads(run)
    yield records
    if blobs:
        yield contents.check_blobs(run, pictures)
