import asyncio
import logging

import pytest
from mcp.server.mcpserver import Image, MCPServer
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse

from rollbook_core.errors import RollbookError
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.tool import ToolImage
from rollbook_sampler.tools.toolbox import open_toolbox
from tests.sampler.tools.support import SECRET, answer, call, episode, error_of, png, start
from tests.support.mcp_servers import serve_app, server_file
from tests.support.servers import free_port

pytestmark = pytest.mark.anyio

CROWD = 128  # more than an HTTP client's usual pool


def make_server():
    server, everyone = MCPServer("test", log_level="ERROR"), asyncio.Barrier(CROWD)

    @server.tool()
    async def meet(number: int) -> str:
        await everyone.wait()
        return str(number)

    @server.tool()
    async def hang() -> str:
        await asyncio.sleep(600)

    @server.tool()
    async def repeat(text: str, times: int = 1) -> str:
        return text * times

    @server.tool()
    async def draw() -> Image:
        return Image(data=png(), format="png")

    return server


def guarded(app):
    async def check(scope, receive, send):
        is_known = scope["type"] != "http" or (
            Headers(scope=scope).get("authorization") == f"Bearer {SECRET}"
        )
        await (app if is_known else PlainTextResponse("no", 401))(scope, receive, send)

    return check


@pytest.fixture(scope="module")
def remote():
    with serve_app(guarded(make_server().streamable_http_app())) as url:
        yield {"mcp_manager_url": f"{url}/mcp", "mcp_auth_token": SECRET}


async def test_a_url_and_a_token_are_enough_whatever_the_proxy_variables(remote, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    async with episode(**remote) as session:
        assert await answer(session, "repeat", text="ab", times=2) == "abab"
        assert (await call(session, "draw")).images == (ToolImage("image/png", png()),)
        assert "times" in error_of(await call(session, "repeat", text="a", times="many"))
        long = await answer(session, "repeat", text="a", times=2_000_000)
    assert long.endswith("[cut at 20000 of 2000000 characters]")


async def test_headers_come_from_the_file_and_stay_out_of_logs(
    remote, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("WEB", SECRET)
    url = remote["mcp_manager_url"] + "?api_key=key-in-the-query"
    path = server_file(tmp_path, web={"url": url, "headers": {"Authorization": "Bearer ${WEB}"}})
    async with episode(mcp_servers=path) as session:
        assert await answer(session, "repeat", text=f"<{SECRET}>") == "<***>"
    ours = "".join(r.getMessage() for r in caplog.records if not r.name.startswith("uvicorn"))
    assert "api_key=***" in ours
    assert "key-in-the-query" not in ours


async def test_all_episodes_wait_on_one_connection_at_once(remote):
    async def rollout(number):
        async with toolbox.session() as session:
            return int(await answer(session, "meet", number=number))

    async with open_toolbox(ToolSettings(**remote, tool_connections="shared")) as toolbox:
        assert await asyncio.gather(*map(rollout, range(CROWD))) == list(range(CROWD))


async def test_a_silent_tool_fails_at_the_deadline(remote):
    async with episode(**remote, tool_timeout=1) as session:
        assert error_of(await call(session, "hang")).startswith("timeout")
        assert await answer(session, "repeat", text="a") == "a"


async def test_a_wrong_token_path_or_port_is_named(remote):
    for change, cause in [
        ({"mcp_auth_token": "a-wrong-token"}, "HTTP 401 Unauthorized"),
        ({"mcp_manager_url": remote["mcp_manager_url"] + "x"}, "HTTP 404 Not Found"),
        ({"mcp_manager_url": f"http://127.0.0.1:{free_port()}/mcp"}, "connection attempts failed"),
    ]:
        with pytest.raises(RollbookError, match=rf"^MCP server mcp at http://127\S+: .*{cause}\.$"):
            await start(**remote | change)


async def test_the_older_sse_transport_works(tmp_path):
    with serve_app(guarded(make_server().sse_app())) as url:
        entry = {
            "type": "sse",
            "url": f"{url}/sse",
            "headers": {"Authorization": f"Bearer {SECRET}"},
        }
        async with episode(mcp_servers=server_file(tmp_path, old=entry)) as session:
            assert await answer(session, "repeat", text="a", times=3) == "aaa"
