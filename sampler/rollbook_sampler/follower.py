"""Following the learner's versions: fetch one in the background, then pause only to apply it.

An engine that takes patches is given just what has changed since the version that it holds. For
any other, the last whole version stays on disk, and patches are folded into it in the background.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from rollbook_core.errors import StoreError
from rollbook_core.types import Weights
from rollbook_sampler.agreement import ProbeCheck, check_weights
from rollbook_sampler.engines import Engine, UnusablePatchError
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.weights import versions
from rollbook_storage.weights.transport import Held

_FIRST_TOKEN_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Fetched:
    version: versions.Version
    weights: Weights | None
    cleanup: ExitStack  # deletes its folder


class VersionFollower:
    def __init__(
        self, session: WorkerSession, engine: Engine, probes: ProbeCheck, start: Weights | None
    ) -> None:
        """`start` is the adapter that the run began with, which the store does not hold."""
        self._start = start
        self._session, self._run, self._engine, self._probes = session, session.run, engine, probes
        self.held = self.wanted = 0
        self.fetching: asyncio.Task[_Fetched] | None = None
        self._base: Held | None = None  # what the next version may be a patch to
        self._base_folder = ExitStack()
        self._takes_patches = engine.takes_patches
        self._timing: asyncio.Task[None] | None = None
        self._began = time.monotonic()

    @property
    def is_current(self) -> bool:
        return self.fetching is None and self.wanted == self.held

    async def refresh(self) -> None:
        self.wanted = await asyncio.to_thread(versions.wanted_version, self._run)

    async def advance(self, may_switch_to: Callable[[int], bool]) -> bool:
        """Load what has been fetched, and fetch what is wanted next. False: work is in the way."""
        if self.fetching and self.fetching.done():
            fetched = self.fetching.result()
            number = fetched.version.number
            # A rollback may have come between, and new work must not get tokens from that version.
            is_void = await asyncio.to_thread(versions.is_abandoned, self._run, number)
            is_due = number != self.held and not is_void
            if is_due and not may_switch_to(number):
                return False
            self.fetching = None
            with fetched.cleanup:
                if is_due:
                    await self._load(fetched)
            await self.refresh()
        if self.fetching is None and self.wanted != self.held:
            self.fetching = asyncio.create_task(asyncio.to_thread(self._fetch_wanted))
        return True

    async def close(self) -> None:
        if self._timing:
            self._timing.cancel()
        with self._base_folder, suppress(StoreError):
            if self.fetching:
                (await self.fetching).cleanup.close()

    def _fetch_wanted(self) -> _Fetched:
        version = versions.pin_wanted_version(self._session)
        with ExitStack() as cleanup:
            weights = None if version.number == self.held else self._fetch(version, cleanup)
            return _Fetched(version, weights, cleanup.pop_all())

    def _fetch(self, version: versions.Version, cleanup: ExitStack) -> Weights | None:
        folder = cleanup.enter_context(versions.scratch_folder(self._run))
        return versions.fetch_weights(self._run, version, folder, self._base) or self._start

    async def _load(self, fetched: _Fetched) -> None:
        version, began = fetched.version, time.monotonic()
        weights = await self._update(fetched)
        self.held = version.number
        gap = await self._probes.gap(version.number, version.probe) if version.probe else None
        self._time_first_token(pause=time.monotonic() - began)
        self._keep_as_base(fetched, weights.folder if weights and weights.kind == "full" else None)
        if gap is not None:
            await asyncio.to_thread(versions.record_gap, self._run, version.number, gap)
        elif version.probe:
            await asyncio.to_thread(versions.drop_probe, self._run, version.number)

    async def _update(self, fetched: _Fetched) -> Weights | None:
        """Return what the engine was given in the end."""
        number, weights = fetched.version.number, fetched.weights
        try:
            await self._engine.update(number, weights)
        except UnusablePatchError as error:
            logging.getLogger(__name__).warning("Loading each version whole: %s", error)
            self._takes_patches, self._base = False, None
            weights = await asyncio.to_thread(self._fetch, fetched.version, fetched.cleanup)
            await self._engine.update(number, weights)
        await check_weights(self._engine, number, weights)
        return weights

    def _keep_as_base(self, fetched: _Fetched, whole: Path | None) -> None:
        self._base_folder.close()
        self._base = None
        if (files := fetched.version.files) and self._takes_patches:
            self._base = Held(files, None)
        elif files and whole:
            self._base, self._base_folder = Held(files, whole), fetched.cleanup.pop_all()

    def _time_first_token(self, pause: float) -> None:
        async def record(number: int, sampled: int) -> None:
            while self._engine.sampled_tokens == sampled:
                await asyncio.sleep(_FIRST_TOKEN_POLL_SECONDS)
            uptime = time.monotonic() - self._began
            with suppress(StoreError):  # the loop's own calls report it
                await asyncio.to_thread(versions.record_load, self._run, number, pause, uptime)

        if self._timing:
            self._timing.cancel()
        self._timing = asyncio.create_task(record(self.held, self._engine.sampled_tokens))
