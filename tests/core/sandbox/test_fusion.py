import asyncio

import pytest
from pydantic import ValidationError

from rollbook_core.sandbox import Result, SandboxError, SandboxSettings, fusion, open_sandbox
from tests.support.sandboxes import fusion_server, needs_bubblewrap

pytestmark = needs_bubblewrap


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(fusion, "_RETRY_DELAYS", (0, 0))
    with fusion_server() as server:
        yield server


def run(url, code="print(1)", timeout=60, stdin="", **settings):
    async def main():
        async with open_sandbox(SandboxSettings(url=url, **settings)) as sandbox:
            return await sandbox.run(code, timeout=timeout, stdin=stdin)

    return asyncio.run(main())


def test_a_run_is_sent_with_its_input_limits_and_key(server):
    code = "print(input()); raise SystemExit(3)"
    result = run(f"{server.url}/run_code", code, stdin="é\n", max_memory_mb=300, api_key="k3y-k3y")
    assert result == Result("é\n", "", 3)
    [(request, key)] = server.requests
    assert (request["run_timeout"], request["memory_limit_MB"], key) == (60, 300, "Bearer k3y-k3y")


def test_limits_are_results(server):
    assert run(server.url, "while True: pass", timeout=0.1).limit == "time"
    assert run(server.url, "print('x' * 2**21)", max_output_mb=1).limit == "output"


def test_a_busy_server_is_asked_again(server):
    server.scripted += [(504, {}), (200, {"status": "SandboxError", "message": "no space"})]
    assert run(server.url).stdout == "1\n"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ((503, {}), "HTTP 503"),
        ((401, {}), "HTTP 401"),
        ((200, b"<html>"), "not answer in JSON"),
        ((200, {"status": "Success", "run_result": None}), "not answer as SandboxFusion"),
        ((200, {"status": "SandboxError", "message": "no space"}), "no space"),
    ],
)
def test_a_broken_server_is_an_error_and_no_result(server, reply, error):
    server.scripted += [reply] * 3
    with pytest.raises(SandboxError, match=error):
        run(server.url)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"url": "127.0.0.1:8080"}, "must be a URL"),
        ({"url": "http://me:pw@127.0.0.1"}, "use api_key"),
        ({"url": "http://127.0.0.1", "max_processes": 8}, "max_processes has no effect"),
        ({"api_key": "k"}, "api_key has no effect"),
    ],
)
def test_bad_settings_are_refused(settings, error):
    with pytest.raises(ValidationError, match=error):
        SandboxSettings(**settings)
