"""The reward itself: one run in the sandbox for each reply, and what its report means."""

import asyncio
import math
import secrets
import sys
from functools import cached_property

from rollbook_core.sandbox import (
    MB,
    Result,
    Sandbox,
    SandboxError,
    SandboxSettings,
    module_of,
    open_sandbox,
)
from rollbook_core.sandbox.mounts import package_files
from rollbook_core.types import Task
from rollbook_rewarder.reward import Detailed, Failure, Outcome, Request, Reward, version_of
from rollbook_rewarder.settings import RewardSettings
from rollbook_rewarder.unit_tests.inside.values import Objects, encode
from rollbook_rewarder.unit_tests.replies import readings
from rollbook_rewarder.unit_tests.suites import Suite, read_suite

_VERSION = 2  # raise it with any change that can alter a value
_TIMEOUT = 10
_MAX_TIMEOUTS_A_REPLY = 20  # or code that stops its checker would hold a slot for an hour
_SPARE_SECONDS = 5
_INSIDE = "rollbook_rewarder.unit_tests.inside"
_MODULES = ("columns", "values", "peer", "outputs", "assembly", "solution", "processes", "checker")
_KNOWN_GOOD = Task("check", "", columns={"test_list": ["assert double(2) == 4"]})


class UnitTestReward(Reward[Suite]):
    entry_options = ("timeout", "partial_credit", "sandbox")

    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self._timeout = settings.timeout or _TIMEOUT
        self._sandbox: Sandbox | None = None
        self._limits = settings.sandbox or SandboxSettings()
        self._gives_share = bool(settings.partial_credit)
        limits = self._limits.model_dump(exclude={"url", "api_key", "max_concurrency"})
        self.derived_version = version_of(_VERSION, float(self._timeout), self._gives_share, limits)

    def read_reference(self, task: Task) -> Suite:
        suite = read_suite(task, self._packages)
        absent = set(suite.imports) - sys.stdlib_module_names - self._packages
        if absent and not self._limits.url:
            raise ValueError(
                f"has tests that import {min(absent)}, which the sandbox lacks. Install it, and "
                "add it to the reward's sandbox.packages"
            )
        return suite

    async def start(self) -> None:
        """Try the whole path, so that a sandbox that fails everything is not taken for 0s."""
        self._sandbox = open_sandbox(self._limits)
        await self._sandbox.check()
        outcome = await self._score_one("double = lambda x: 2 * x", read_suite(_KNOWN_GOOD), 60)
        if not isinstance(outcome, Detailed) or outcome.value != 1:
            cause = outcome.error if isinstance(outcome, Failure) else outcome.logged
            raise SandboxError(f"{self.label} cannot run tests in its sandbox: {cause}")

    async def close(self) -> None:
        if self._sandbox:
            await self._sandbox.close()

    async def score(self, request: Request, reference: Suite, indices: list[int]) -> list[Outcome]:
        # Replies that are alike are run once.
        distinct = list(dict.fromkeys(request.completions[index] for index in indices))
        runs = (self._score_one(text, reference, self._timeout) for text in distinct)
        outcomes = dict(zip(distinct, await asyncio.gather(*runs), strict=True))
        return [outcomes[request.completions[index]] for index in indices]

    @cached_property
    def _packages(self) -> set[str]:
        files = {} if self._limits.url else package_files(self._limits.packages)
        return {name.partition(".")[0] for name in files}

    async def _score_one(self, reply: str, suite: Suite, timeout: float) -> Detailed | Failure:
        assert self._sandbox is not None, "the reward was not started"
        if not (blocks := readings(reply, suite.stub)):
            return self._outcome(0, suite, "the reply has no code")
        limits, secret = self._limits, secrets.token_hex(16)
        job = suite.job | {
            "reply": blocks,
            "names": suite.names,
            "secret": secret,
            "timeout": timeout,
            "runs_all": self._gives_share,
            "max_output": limits.max_output_mb * MB,
        }
        seconds = math.ceil(timeout * min(suite.size + 1, _MAX_TIMEOUTS_A_REPLY) + _SPARE_SECONDS)
        try:
            result = await self._sandbox.run(
                f"from {_INSIDE}.checker import main\nmain({bool(limits.url)}, {seconds})",
                timeout=seconds,
                stdin=encode(job, Objects(), []).decode(),
                modules=[module_of(f"{_INSIDE}.{name}") for name in _MODULES],
            )
        except SandboxError as error:
            return Failure(str(error))
        return self._read_report(result, secret, suite)

    def _read_report(self, result: Result, secret: str, suite: Suite) -> Detailed | Failure:
        lines = result.stdout.split("\n")
        if verdict := next((line for line in lines if line.startswith(f"{secret} ")), None):
            _, count, *failure = verdict.split(" ", 2)
            return self._outcome(int(count), suite, "".join(failure))
        if "started" in lines or result.limit == "output":  # the checker itself prints little
            broken = result.limit and f"it broke the limit on {result.limit}"
            return self._outcome(0, suite, broken or "it ended the checker")
        cause = result.stderr.strip().rpartition("\n")[2][:300] or result.limit or "no reason given"
        return Failure(f"the tests could not be started: {cause}")

    def _outcome(self, passed: int, suite: Suite, failure: str) -> Detailed:
        value = passed / suite.size if self._gives_share else float(passed == suite.size)
        return Detailed(value, {"failure": failure} if failure else None)
