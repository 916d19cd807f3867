"""The interface of a sandbox, and how a run ends."""

import asyncio
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, Self

from rollbook_core.errors import RollbookError
from rollbook_core.sandbox.settings import SandboxSettings

MB = 2**20
Limit = Literal["time", "memory", "output"]


class SandboxError(RollbookError):
    """The sandbox itself failed, which says nothing about the code that it was given."""


class Module(NamedTuple):
    name: str
    source: str


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    exit_code: int | None  # negative for a signal, and None if the run was ended at a limit
    limit: Limit | None = None


class Sandbox(ABC):
    def __init__(self, settings: SandboxSettings, default_concurrency: int) -> None:
        self.settings = settings
        self.slots = asyncio.Semaphore(settings.max_concurrency or default_concurrency)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abstractmethod
    async def run(
        self, code: str, *, timeout: float, stdin: str = "", modules: Sequence[Module] = ()
    ) -> Result:
        """Run a script. Whatever it does is a result, and only a broken sandbox raises.

        `modules` are trusted ones that are loaded first, in their order, for the script to import.
        Waiting for a free slot does not count towards `timeout`.
        """

    @abstractmethod
    async def check(self) -> str:
        """Try the sandbox, and describe it in a sentence. Raise SandboxError if it is unusable."""

    @abstractmethod
    async def close(self) -> None:
        """End its processes and connections."""


@cache
def module_of(name: str) -> Module:
    """Return one of our own modules, to be run where Rollbook is not installed."""
    spec = importlib.util.find_spec(name)
    assert spec is not None
    assert spec.origin is not None
    return Module(name, Path(spec.origin).read_text(encoding="utf-8"))
