"""A tiny run of the real command, hit by seeded faults. benchmarks/faults.py is its long form."""

import json
import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress

import psutil
import sqlalchemy as sa
import yaml

from rollbook_core.errors import StoreError
from rollbook_storage.db.connection import EMBEDDED_FILE
from rollbook_storage.queries.audit import audit
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from rollbook_storage.weights import versions
from tests.support.ray_nodes import assert_all_end, kill_family

TASKS, LEASE = 300, 3
# Over a stall, and on Ray also over the time for which a busy worker may not answer.
FROZEN = {"ray": 12, "local": LEASE + 3}
_ROLES = ("sampler", "rewarder", "learner")
# What the bucket's proxy can answer, and to which requests.
_S3_FAULTS = {
    "slow_down": ("start", "put", "get"),
    "internal_error": ("complete", "delete"),
    "too_many_requests": ("part", "head"),
    "request_timeout": ("part", "put"),
    "error_in_200": ("complete",),
    "empty_200": ("complete",),
    "lost_answer": ("complete",),
    "cut_short": ("get",),
}
_REWARD = "def letters(completion):\n    return sum(map(str.isalpha, completion)) / 8\n"


class Chaos:
    """Each method listed in `kinds` is a fault, and returns False if it found no target."""

    def __init__(self, folder, model, seed, *overrides, servers=None, nodes=None, launcher="ray"):
        """`servers` are FailingServers; without them, the store is the embedded one."""
        self._folder, self._random, self._overrides = folder, random.Random(seed), overrides
        self._servers, self._nodes, self._launcher = servers, nodes, launcher
        self._settings = servers.store if servers else StoreSettings()
        self.faults, self.exits = Counter(), Counter()
        self._accepted, self._family, self._may_exit = set(), set(), False
        self._pids = []
        self._write_project(model)
        self.kinds = [f"{how}_{role}" for how in ("kill", "stall", "freeze") for role in _ROLES]
        self.kinds += ["kill_driver", "terminate_driver", "second_driver", "kill_node", "full_disk"]
        self.kinds += ["corrupt_checkpoint"]
        if servers:
            self.kinds += ["restart_postgres", "crash_postgres", "kill_minio", "rotate_keys"]
            self.kinds += ["switch_over", "demote_primary", "fail_over_with_loss"]
            self.kinds += [f"s3_{fault}" for fault in _S3_FAULTS]
        else:
            self.kinds += ["corrupt_version", "freeze_writer"]

    def run(self, bursts):
        """Inject each burst of faults, let the run get further, and at last have it finish."""
        self._launch(10**6)
        try:
            self._wait_for_progress(5)
            for burst in bursts:
                for kind in burst:
                    self._look()
                    if self._inject(kind) is not False:
                        self.faults[kind] += 1
                    time.sleep(self._random.uniform(0, 0.3))
                self._wait_for_progress(4)
                self._may_exit = False
            return self._finish()
        finally:
            kill_family(self._driver)

    def _inject(self, kind):
        how, _, role = kind.partition("_")
        if how == "s3":
            return self._fail_requests(role)
        if role not in _ROLES:
            return getattr(self, kind)()
        if not (found := self._workers(role)):
            return False
        with suppress(psutil.NoSuchProcess):
            target = self._random.choice(found)
            target.kill() if how == "kill" else target.suspend()
            if how == "stall":  # for longer than its lease, so that its writes come late
                time.sleep(LEASE + 1)
                target.resume()
            return True
        return False

    def freeze_writer(self):
        """Freeze the rewarder while it holds SQLite's write lock, so that nobody can write."""
        deadline = time.monotonic() + 60
        for target in self._workers("rewarder")[-1:]:
            with suppress(psutil.NoSuchProcess):
                while time.monotonic() < deadline:
                    target.suspend()
                    if self._stays_locked():
                        return True
                    target.resume()
                    time.sleep(self._random.uniform(0, 0.01))
        return False

    def kill_driver(self):
        return self._end_driver(self._driver.kill)

    def terminate_driver(self):
        return self._end_driver(self._driver.terminate)

    def kill_node(self):
        if self._nodes is None:  # the driver's private node, with all that runs on it
            return self._end_driver(lambda: kill_family(self._driver))
        self._nodes.kill_second_node()
        return self._nodes.add_node()

    def second_driver(self):
        if self._may_exit or not self._workers("driver"):
            return False
        rival = subprocess.run(**self._command(10**6), capture_output=True, text=True, timeout=300)
        assert "already running" in rival.stderr, rival.stdout + rival.stderr
        return True

    def full_disk(self):
        """The learner can make no file of any size, as on a disk with no room."""
        self._may_exit = True
        for rank in (ranks := self._workers("learner")):
            with suppress(psutil.NoSuchProcess):
                rank.rlimit(resource.RLIMIT_FSIZE, (1 << 14, 1 << 14))
        return bool(ranks)

    def corrupt_checkpoint(self):
        ranks = self._workers("learner")
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()
        with self._open() as store, (run := store.run("chaos")).read() as db:
            files = versions.newest_checkpoint(db, run).checkpoint
            return self._spoil(run, files[min(files)])

    def corrupt_version(self):
        with self._open() as store:
            files = versions.stored_version(run := store.run("chaos")).files
            patches = [name for name in files if name.startswith("patches/")]
            return self._spoil(run, files[max(patches or files)])

    def restart_postgres(self):
        self._outage(self._servers.postgres.primary, signal.SIGINT)

    def crash_postgres(self):
        self._outage(self._servers.postgres.primary, signal.SIGQUIT)

    def kill_minio(self):
        self._outage(self._servers.minio, signal.SIGKILL)

    def switch_over(self):
        """A primary that is shut down hands its standby all that it has written."""
        (pair := self._servers.postgres).catch_up()
        pair.primary.stop(signal.SIGINT)
        self._promote(pair)

    def demote_primary(self):
        (pair := self._servers.postgres).demote()
        self._pause()
        pair.catch_up()
        pair.promote()
        time.sleep(LEASE)  # during which the old primary still answers
        pair.rejoin()

    def fail_over_with_loss(self):
        """The standby misses the newest rollouts, which `_look` must therefore not note."""
        (pair := self._servers.postgres).cut_off_standby()
        newest = self._query(query := "SELECT max(trajectory_id) FROM trajectories")
        has_lost = _comes_true(lambda: self._query(query) != newest)
        pair.primary.stop(signal.SIGQUIT)
        self._promote(pair)
        return has_lost

    def rotate_keys(self):
        refusal = self._random.choice(["expired_token", "unknown_key"])
        self._servers.rotate_keys(refusal, self._pause)

    def _fail_requests(self, fault):
        """Fail more requests than boto3 repeats, or fewer. Some may overlap later faults."""
        before = (s3 := self._servers.s3).answered[fault]
        s3.fail(fault, *_S3_FAULTS[fault], times=self._random.choice([1, 3, 14]))
        return _comes_true(lambda: s3.answered[fault] > before)

    def _promote(self, pair):
        self._pause()
        pair.promote()
        pair.rejoin()

    def _pause(self):
        time.sleep(self._random.choice([0, 1, LEASE + 2]))

    def _stays_locked(self):
        with closing(sqlite3.connect(self._folder / "run" / EMBEDDED_FILE, timeout=2)) as db:
            try:
                db.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return True
        return False

    def _outage(self, server, how):
        server.stop(how)
        self._pause()
        server.start()

    def _spoil(self, run, digest):
        (junk := self._folder / f"junk-{time.monotonic_ns()}").write_bytes(b"not what was stored")
        run.store.backend.put(f"{run.row().blob_prefix}/weights/{digest}", junk)
        return True

    def _end_driver(self, end):
        if self._driver.poll() is not None:
            return False
        self._may_exit = True
        return end()

    def _wait_for_progress(self, steps):
        """Run the same command again whenever the driver has ended."""
        goal, deadline = self._look() + steps, time.monotonic() + 400
        while self._look() < goal or self._driver.poll() is not None or self._is_stopping():
            if (status := self._driver.poll()) is not None:
                said = self._log().rpartition("\nerror: ")[2][:200] if status == 1 else ""
                assert self._may_exit, f"the driver ended with {status}:\n{self._log()[-3000:]}"
                assert "Traceback" not in said, self._log()[-3000:]
                self.exits[f"{status} {said.partition(':')[0][:24]}".strip()] += 1
                self._launch(10**6)
            assert time.monotonic() < deadline, f"the run is stuck:\n{self._log()[-3000:]}"
            time.sleep(0.3)

    def _is_stopping(self):
        return self._query("SELECT status FROM runs") != [("running",)]

    def _finish(self):
        self._driver.terminate()
        assert self._driver.wait(300) == 130, self._log()[-3000:]
        self._launch(last := self._look() + 3)
        assert self._driver.wait(400) == 0, self._log()[-3000:]
        assert self._query("SELECT status, step FROM runs") == [("finished", last)]
        assert self._query("SELECT count(*) FROM tasks WHERE split = 'train'") == [(TASKS,)]
        assert self._accepted <= set(self._query("SELECT trajectory_id, seed FROM trajectories"))
        assert self._query("SELECT max(trained_count) FROM trajectories") == [(1,)]
        assert self._query("SELECT max(max_staleness) FROM steps")[0][0] <= 2
        with self._open() as store:
            assert [each for each in audit(store.run("chaos")) if each.violations] == []
        assert_all_end(self._family)
        return {
            "steps": last,
            "trajectories": self._query("SELECT count(*) FROM trajectories")[0][0],
            "restarts": dict(self._query("SELECT role, count(*) FROM restarts GROUP BY role")),
            "s3_errors": dict(self._servers.s3.answered) if self._servers else {},
            "given_up": self._query("SELECT count(*) FROM tasks WHERE status = 'failed'")[0][0],
        }

    def _look(self):
        """Note what has been accepted and started so far, and return the furthest step."""
        newest = max(self._accepted, default=(0,))[0]
        recent = f"SELECT trajectory_id, seed FROM trajectories WHERE trajectory_id > {newest}"
        self._accepted.update(self._query(recent))
        for process in [self._driver, *self._workers()]:
            with suppress(psutil.NoSuchProcess):
                self._family.update(
                    [psutil.Process(process.pid), *process.children(recursive=True)]
                )
        return max((step for (step,) in self._query("SELECT step FROM runs")), default=0)

    def _workers(self, role=None):
        """Only our own descendants, as a dead worker's id may have gone to another process."""
        ours = {each.pid: each for each in psutil.Process().children(recursive=True)}
        # A writer that is frozen in the middle of a commit holds up SQLite's readers too.
        self._pids = self._query("SELECT role, pid FROM workers ORDER BY worker_id") or self._pids
        return [ours[pid] for its, pid in self._pids if pid in ours and role in (None, its)]

    def _query(self, sql):
        with suppress(StoreError), self._open() as store, store.database.read() as db:
            return [tuple(row) for row in db.execute(sa.text(sql))]
        return []

    def _open(self):
        return Store(
            self._servers.direct if self._servers else self._settings, self._folder / "run"
        )

    def _launch(self, steps):
        with (self._folder / "log").open("a") as log:
            self._log_start = log.tell()
            self._driver = psutil.Popen(**self._command(steps), stdout=log, stderr=log)

    def _log(self):
        return (self._folder / "log").read_bytes()[self._log_start :].decode(errors="replace")

    def _command(self, steps):
        words = ["train", "chaos.yaml", f"learner.max_steps={steps}", *self._overrides]
        environment = (
            self._nodes.environment if self._nodes else os.environ | {"RAY_ADDRESS": "local"}
        )
        command = [sys.executable, "-m", "rollbook", *words]
        return {
            "args": command,
            "cwd": self._folder,
            "env": environment | {"ROLLBOOK_LAUNCHER": self._launcher},
        }

    def _write_project(self, model):
        rows = (json.dumps({"prompt": f"Task {number}"}) for number in range(TASKS))
        (self._folder / "tasks.jsonl").write_text("\n".join(rows))
        (self._folder / "mine.py").write_text(_REWARD)
        urls = self._settings.model_dump(include={"database_url", "blob_url"})
        config = {
            "run": {"dir": str(self._folder / "run"), "frozen_seconds": FROZEN[self._launcher]},
            "model": {"name": str(model), "torch_dtype": "bfloat16"},  # whose versions are patches
            "data": {"train": "tasks.jsonl", "eval": "tasks.jsonl", "max_eval_tasks": 4},
            "store": urls | {"lease_seconds": LEASE},
            "sampler": {"max_new_tokens": 8, "num_generations": 4},
            "rewards": ["mine.py:letters"],
            "learner": {
                "groups_per_step": 2,
                "save_steps": 2,
                "save_total_limit": 3,
                "eval_steps": 7,
            },
        }
        (self._folder / "chaos.yaml").write_text(yaml.safe_dump(config))


def _comes_true(condition):
    """Wait long enough for workers that the last fault killed to be at work again."""
    deadline = time.monotonic() + 60
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds
