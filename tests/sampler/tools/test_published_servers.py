import asyncio
import json
from contextlib import ExitStack

import pytest

from tests.sampler.tools.support import answer, call, episode, error_of
from tests.support import mcp_servers
from tests.support.mcp_servers import EVERYTHING_TOOLS, server_file
from tests.support.servers import free_port

pytestmark = pytest.mark.anyio


async def test_published_servers_work_side_by_side_over_both_transports(tmp_path):
    with mcp_servers.everything_over_http() as web:
        local = mcp_servers.everything_over_stdio()
        path = server_file(tmp_path, time=mcp_servers.time_server(), web=web, local=local)
        async with episode(mcp_servers=path, allow_tools=["*_time", *EVERYTHING_TOOLS]) as session:
            zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
            converted = json.loads(await answer(session, "convert_time", time="12:00", **zones))
            assert "T21:00:00" in converted["target"]["datetime"]
            assert "Mars" in error_of(await call(session, "get_current_time", timezone="Mars"))
            assert (await call(session, "get_current_time")).failure == "formaterror"
            for server in ("web", "local"):
                assert "is 5" in await answer(session, f"{server}__get_sum", a=2, b=3)
                (image,) = (await call(session, f"{server}__get_tiny_image")).images
                assert image.mime_type == "image/png"
                weather = f"{server}__get_structured_content"
                assert "temperature" in json.loads(
                    await answer(session, weather, location="Chicago")
                )


async def test_an_http_server_that_restarts_costs_only_the_calls_in_flight():
    port, slow = free_port(), "trigger-long-running-operation"
    with ExitStack() as running:
        url = running.enter_context(mcp_servers.everything_over_http(port))["url"]
        async with episode(mcp_manager_url=url, allow_tools=["echo", slow]) as session:
            in_flight = asyncio.create_task(call(session, slow, duration=600, steps=1))
            assert await answer(session, "echo", message="before") == "Echo: before"
            running.close()
            assert error_of(await in_flight).startswith("server unavailable")
            assert error_of(await call(session, "echo", message="")).startswith(
                "server unavailable"
            )
            running.enter_context(mcp_servers.everything_over_http(port))
            echoes = await asyncio.gather(*(answer(session, "echo", message=m) for m in "abcdefgh"))
    assert echoes == [f"Echo: {message}" for message in "abcdefgh"]
