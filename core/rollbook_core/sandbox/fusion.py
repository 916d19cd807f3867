"""The remote sandbox: each run is a `POST /run_code` to a SandboxFusion server.

The server isolates the code as it was set up to, and is told the limits on time and memory. A run
leaves nothing behind, so a request that finds the server busy or away is safe to send again.
"""

import asyncio
import json
from collections.abc import Sequence
from urllib.parse import urlsplit

import httpx2

from rollbook_core.errors import first_line
from rollbook_core.net.chat_api.addresses import is_loopback
from rollbook_core.parsing import load_json, replace_surrogates
from rollbook_core.redaction import remember_secret
from rollbook_core.sandbox.base import MB, Module, Result, Sandbox, SandboxError
from rollbook_core.sandbox.settings import SandboxSettings

_CONCURRENCY = 16
_RETRY_DELAYS = (0.5, 2.0)
_CONNECT_SECONDS, _QUEUE_SECONDS = 10, 60
_JSON_BYTES_PER_BYTE = 6  # as in \u0000
_LOADER = """\
import sys
for name, source in {modules!r}:
    sys.modules[name] = module = type(sys)(name)
    exec(compile(source, "<%s>" % name, "exec"), vars(module))
exec(compile({code!r}, "<code>", "exec"), {{"__name__": "__main__"}})
"""
_PROBE = "import sys; print(input(), *sys.version_info[:2])"
_OLDEST_PYTHON = (3, 10)


class _BusyError(SandboxError):
    """Another attempt may succeed."""


class FusionSandbox(Sandbox):
    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings, _CONCURRENCY)
        assert settings.url is not None
        # verl's configs name the route too.
        self._url = settings.url.rstrip("/").removesuffix("/run_code") + "/run_code"
        self._client: httpx2.AsyncClient | None = None

    async def run(
        self, code: str, *, timeout: float, stdin: str = "", modules: Sequence[Module] = ()
    ) -> Result:
        if modules:
            code = _LOADER.format(modules=[tuple(each) for each in modules], code=code)
        request = {
            "language": "python",
            "code": replace_surrogates(code),
            "stdin": replace_surrogates(stdin),
            "run_timeout": timeout,
            "memory_limit_MB": self.settings.max_memory_mb,
        }
        async with self.slots:
            for delay in _RETRY_DELAYS:
                try:
                    return await self._ask(request, timeout)
                except _BusyError:
                    await asyncio.sleep(delay)
            return await self._ask(request, timeout)

    async def check(self) -> str:
        result = await self.run(_PROBE, timeout=_QUEUE_SECONDS, stdin="ready\n")
        match result.stdout.split():
            case ["ready", major, minor] if (int(major), int(minor)) >= _OLDEST_PYTHON:
                return f"The server at {self._url} runs code, in Python {major}.{minor}."
        said = (result.stderr or result.stdout).strip()[-200:]
        raise SandboxError(self._problem(f"does not run Python 3.10 or newer: {said!r}"))

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()
            self._client = None

    async def _ask(self, request: dict[str, object], timeout: float) -> Result:
        most = 2 * _JSON_BYTES_PER_BYTE * self.settings.max_output_mb * MB + MB
        body, seconds = bytearray(), timeout + _QUEUE_SECONDS
        try:
            async with (
                asyncio.timeout(seconds),
                self._connect().stream("POST", self._url, content=json.dumps(request)) as reply,
            ):
                if (status := reply.status_code) != 200:
                    kind = _BusyError if status == 429 or status >= 500 else SandboxError
                    raise kind(self._problem(f"answered HTTP {status}"))
                async for chunk in reply.aiter_bytes():
                    body += chunk
                    if len(body) > most:
                        return Result("", "", None, "output")
        except TimeoutError:
            raise SandboxError(self._problem(f"gave no answer in {seconds:g} s")) from None
        except httpx2.HTTPError as error:
            raise _BusyError(self._problem(f"cannot be reached: {first_line(error)}")) from None
        try:
            return self._result(load_json(body.decode()))
        except ValueError:
            raise SandboxError(self._problem("did not answer in JSON")) from None

    def _result(self, reply: object) -> Result:
        match reply:
            case {"status": "SandboxError", **rest}:
                # The message quotes the code before it gives the cause.
                raise _BusyError(self._problem(f"failed: {str(rest.get('message'))[-200:]!r}"))
            case {"run_result": {"status": "TimeLimitExceeded", **run}}:
                code = None
            case {"run_result": {"status": "Finished", "return_code": int(code), **run}}:
                pass
            case _:
                raise SandboxError(self._problem("did not answer as SandboxFusion does"))
        most = self.settings.max_output_mb * MB
        stdout, stderr = (str(run.get(name) or "") for name in ("stdout", "stderr"))
        if max(len(stdout), len(stderr)) > most:
            return Result(stdout[:most], stderr[:most], None, "output")
        return Result(stdout, stderr, code, "time" if code is None else None)

    def _connect(self) -> httpx2.AsyncClient:
        if self._client is None:
            headers = {"Content-Type": "application/json"}
            if self.settings.api_key:
                remember_secret(key := self.settings.api_key.get_secret_value())
                headers["Authorization"] = f"Bearer {key}"
            self._client = httpx2.AsyncClient(
                headers=headers,
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                limits=httpx2.Limits(max_connections=None),
                trust_env=not is_loopback(urlsplit(self._url).hostname),
            )
        return self._client

    def _problem(self, what: str) -> str:
        return f"sandbox.url: the server at {self._url} {what}."
