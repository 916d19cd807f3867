"""Asking a live run to pause, resume or stop. Its workers and its driver do the rest."""

from rollbook_core.errors import ConflictError
from rollbook_storage.store import Run


def pause(run: Run) -> str:
    return _move(run, ("running",), "paused", None)


def resume(run: Run) -> str:
    return _move(run, ("paused",), "running", None)


def stop(run: Run, reason: str) -> str:
    return _move(run, ("running", "paused"), "stopping", reason, or_already="stopped")


def _move(
    run: Run, sources: tuple[str, ...], target: str, reason: str | None, or_already: str = ""
) -> str:
    """Return the run's status. Asking twice is no error, so that a request can be repeated."""
    with run.change() as db:
        if (status := str(run.lock(db).status)) in (target, or_already):
            return status
        if status not in sources:
            raise ConflictError(f"Run {run.name} is {status}, not {' or '.join(sources)}.")
        run.update(db, status=target, reason=reason)
    return target
