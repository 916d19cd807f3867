"""Measuring workers and the Postgres under them, for the two store benchmarks."""

import multiprocessing
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from types import ModuleType

import numpy as np
import psutil
import psycopg
import sqlalchemy as sa
from numpy.typing import NDArray

from rollbook.output.terminal import table
from rollbook_storage.store import Run

_POLL_SECONDS, _START_SECONDS = 0.5, 180
_BUSY = "SELECT count(DISTINCT worker_id) FROM rb_groups WHERE run_id = %s AND status = 'sampling'"
_ACTIVITY = """
SELECT CASE WHEN wait_event_type IN ('Lock', 'LWLock', 'IO') THEN wait_event END, count(*)
FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'
GROUP BY 1
"""
_TOTALS = """
SELECT extract(epoch FROM clock_timestamp())::float, pg_current_wal_lsn() - '0/0',
       pg_database_size(current_database()), (SELECT coalesce(max(id), 0) FROM rb_trajectories)
"""
_COMMITS = """
SELECT v.created_at, (SELECT count(*) FROM rb_uses u JOIN rb_trajectories USING (group_id)
                      WHERE u.step_id = s.id)
FROM rb_steps s JOIN rb_versions v USING (run_id, version)
WHERE run_id = %s AND v.created_at BETWEEN %s AND %s ORDER BY version
"""

Call = tuple[float, float, int]  # seconds, CPU seconds and statements


@dataclass(frozen=True)
class Reading:
    trained: float  # trajectories a second, from the window's first commit to its last
    stored: int  # trajectories, in the whole window
    seconds: float
    worker_cpu: float  # seconds
    server_cpu: float  # NaN if the server is on another machine
    wal_bytes: float
    disk_bytes: float
    connections: int  # the most seen
    waits: dict[str, float]  # connections that wait for each lock or for the disk, on average
    calls: dict[str, list[Call]]

    def milliseconds(self, stage: str, percentile: float) -> float:
        seconds = [call[0] for call in self.calls.get(stage, [])]
        return 1000 * float(np.percentile(seconds, percentile)) if seconds else np.nan

    def stages(self) -> str:
        lines = []
        for name, calls in sorted(self.calls.items()):
            costs = np.sum(calls, axis=0) * (1000, 1000, 1) * 1000 / max(1, self.stored)
            figures = len(calls) / self.seconds, self.milliseconds(name, 50), *costs
            lines.append([name, *(f"{each:,.1f}" for each in figures)])
        heads = ["stage", "calls/s", "median ms", "ms/1,000", "CPU ms/1,000", "statements/1,000"]
        return table(heads, lines)


class Meter:
    """Made before the workers are forked, and used on both sides."""

    def __init__(self, url: str) -> None:
        fork = multiprocessing.get_context("fork")
        self._url, self._reports = url, fork.Queue()
        self.running = fork.Event()  # the run is, so workers may start
        self.all_busy = fork.Event()  # every sampler has started and holds work
        self._began = fork.RawValue("d", 0)
        self._phase = fork.RawValue("i", -1)  # that is being measured
        self._readings: list[Reading] = []

    def clock(self) -> float:
        """Seconds since all were busy."""
        return time.monotonic() - self._began.value

    @contextmanager
    def timing(self, stages: Mapping[type | ModuleType, Sequence[str]]) -> Iterator[None]:
        """In a worker's process: time these functions from now on, and report at the end."""
        calls: dict[tuple[int, str], list[Call]] = defaultdict(list)
        statements: dict[int, int] = defaultdict(int)

        def count(*_: object) -> None:
            statements[threading.get_ident()] += 1

        def now() -> Call:
            return time.perf_counter(), time.thread_time(), statements[threading.get_ident()]

        def timed(name: str, function: Callable[..., object]) -> Callable[..., object]:
            def call(*arguments: object, **options: object) -> object:
                began, result, ended = now(), function(*arguments, **options), now()
                if (phase := self._phase.value) >= 0:
                    spent = ended[0] - began[0], ended[1] - began[1], ended[2] - began[2]
                    calls[phase, name].append(spent)
                return result

            return call

        sa.event.listen(sa.Engine, "before_cursor_execute", count)
        for owner, names in stages.items():
            for name in names:
                label = f"{owner.__name__.rpartition('.')[2]}.{name}"
                setattr(owner, name, timed(label, getattr(owner, name)))
        try:
            yield
        finally:
            self._reports.put(dict(calls))

    def wait_until_busy(self, run: Run, samplers: int) -> None:
        self.running.set()
        deadline = time.monotonic() + _START_SECONDS
        try:
            with psycopg.connect(self._url, autocommit=True) as db:
                while db.execute(_BUSY, [run.id]).fetchall()[0][0] < samplers:
                    if time.monotonic() > deadline:
                        raise SystemExit("Not every sampler got work. Is max_connections enough?")
                    time.sleep(_POLL_SECONDS)
        finally:
            self._began.value = time.monotonic()
            self.all_busy.set()

    def watch(
        self, run: Run, workers: Sequence[BaseProcess], warm_up: float, seconds: float
    ) -> None:
        """Measure the next phase."""
        phase = len(self._readings)
        seen: list[Counter[str]] = []
        end = (phase + 1) * (warm_up + seconds)
        with psycopg.connect(self._url, autocommit=True) as db:
            time.sleep(max(0, end - seconds - self.clock()))
            before, self._phase.value = _totals(db, workers), phase
            while not seen or self.clock() < end:
                seen.append(Counter(dict(db.execute(_ACTIVITY).fetchall())))
                time.sleep(_POLL_SECONDS)
            self._phase.value = -1
            after = _totals(db, workers)
            commits = db.execute(_COMMITS, (run.id, before[0], after[0])).fetchall()
        trained = np.nan
        if len(commits) > 1:
            trained = sum(size for _, size in commits[1:]) / (commits[-1][0] - commits[0][0])
        seconds, wal, disk, stored, worker_cpu, server_cpu = after - before
        waits = {what: n / len(seen) for what, n in sum(seen, Counter()).most_common() if what}
        activity = max(each.total() for each in seen), waits
        self._readings.append(
            Reading(trained, int(stored), seconds, worker_cpu, server_cpu, wal, disk, *activity, {})
        )

    def readings(self, workers: Sequence[BaseProcess]) -> list[Reading]:
        """Wait for the workers to leave, and return what was measured."""
        for _ in workers:
            for (phase, name), calls in self._reports.get(timeout=120).items():
                self._readings[phase].calls.setdefault(name, []).extend(calls)
        for process in workers:
            process.join()
            if process.exitcode:
                raise SystemExit("A worker failed, so nothing is reported.")
        return self._readings


def _totals(db: psycopg.Connection, workers: Sequence[BaseProcess]) -> NDArray[np.float64]:
    worker_cpu = sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in workers)
    return np.array([*db.execute(_TOTALS).fetchall()[0], worker_cpu, _server_cpu(db)], float)


def _server_cpu(db: psycopg.Connection) -> float:
    with suppress(psutil.Error):
        server = psutil.Process(db.info.backend_pid).parent()
        if server and server.name() == "postgres" and db.info.hostaddr in ("127.0.0.1", "::1"):
            seconds = sum(server.cpu_times()[:4])  # with that of the children that have ended
            for child in server.children():
                with suppress(psutil.NoSuchProcess):
                    seconds += sum(child.cpu_times()[:2])
            return float(seconds)
    return np.nan
