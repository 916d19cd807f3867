import asyncio
import base64
from collections import Counter

import pytest
from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import JSONResponse

from rollbook_core.errors import ConfigError, RollbookError
from rollbook_sampler.tools.mcp import manager as manager_module
from rollbook_sampler.tools.tool import ToolImage
from tests.sampler.tools.support import SECRET, answer, call, episode, error_of, png, start
from tests.support.mcp_servers import serve_app
from tests.support.servers import free_port

pytestmark = pytest.mark.anyio

SERVERS = {"web": ["search", "play"], "code": ["search", "execute_code"]}
calls = Counter()


def check_token(authorization: str = Header("")):
    if authorization != f"Bearer {SECRET}":
        raise HTTPException(401, f"{authorization} is not known")


app = FastAPI(dependencies=[Depends(check_token)])


def listing(names):
    return [{"type": "function", "function": {"name": name, "parameters": {}}} for name in names]


@app.get("/mcpapi/servers")
async def servers():
    return {"servers": list(SERVERS)}


@app.get("/mcpapi/server/{name}/tools")
async def tools_of(name: str):
    return {"server": name, "tools": listing(SERVERS[name])}


@app.get("/flat/mcpapi/tools")
async def all_tools():
    return {"tools": listing(["search"])}


@app.post("/mcpapi/tool/{target}")
@app.post("/flat/mcpapi/tool/{target}")
async def run(target: str, arguments: dict):
    """Play the next of `replies`, each a status and a body; status 0 comes too late."""
    replies = arguments.get("replies", [[200, {"content": {"ran": target}}]])
    status, body = replies[min(calls[target], len(replies) - 1)]
    calls[target] += 1
    await asyncio.sleep(0 if status else 1.2)
    return JSONResponse(body, status or 200)


@pytest.fixture(scope="module")
def url():
    with serve_app(app) as base:
        yield base


@pytest.fixture
def manager(url, monkeypatch):
    calls.clear()
    monkeypatch.setattr(manager_module, "RETRY_DELAYS", (0.01,) * len(manager_module.RETRY_DELAYS))
    return {"mcp_manager_url": f"{url}/mcpapi/", "mcp_auth_token": SECRET}


async def test_calls_go_to_the_right_server(manager):
    assert await start(**manager) == ["execute_code", "code__search", "play", "web__search"]
    async with episode(**manager) as session:
        assert await answer(session, "code__search") == '{"ran": "code.search"}'


async def test_naming_a_server_narrows_what_is_shown_and_what_runs(manager):
    assert await start(**manager, mcp_server_name="web") == ["play", "search"]
    async with episode(**manager, mcp_server_name="web") as session:
        assert error_of(await call(session, "execute_code")).startswith("unknown tool")
    assert not calls
    with pytest.raises(ConfigError, match="The servers are: code, web"):
        await start(**manager, mcp_server_name="files")


async def test_a_manager_that_names_no_servers_is_called_by_tool(manager, url):
    async with episode(**manager | {"mcp_manager_url": f"{url}/flat/mcpapi"}) as session:
        assert await answer(session, "search") == '{"ran": "search"}'


async def test_content_is_json_text_or_is_wrapped(manager):
    inline = f"data:image/png;base64,{base64.b64encode(png()).decode()}"
    parts = [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": inline}}]
    async with episode(**manager) as session:
        for content, shown in [
            ({"a": "é"}, '{"a": "é"}'),
            ('{"a":1}', '{"a":1}'),
            ("plain", '{"result": "plain"}'),
            (72, '{"result": 72}'),
            ([1, 2], '{"result": [1, 2]}'),
            (None, '{"result": null}'),
            (parts[:1] * 2, '{"result": "see\\nsee"}'),
        ]:
            assert await answer(session, "play", replies=[[200, {"content": content}]]) == shown
        result = await call(session, "play", replies=[[200, {"content": parts}]])
    assert (result.content, result.images) == ("see", (ToolImage("image/png", png()),))


@pytest.mark.parametrize(
    ("status", "body", "error", "attempts"),
    [
        (404, {"detail": "no such tool"}, "HTTP 404: no such tool", 1),
        (200, {"status_code": 422, "detail": "bad"}, "HTTP 422: bad", 1),
        (200, {"status": "error", "message": "broke"}, "tool failed: broke", 1),
        (200, {"content": {"error": "quota", "detail": SECRET}}, "quota: ***", 1),
        (200, {"content": '{"error": "quota"}'}, "quota: ", 1),
        (200, {"content": {}}, "tool failed: The tool returned nothing.", 1),
        (200, {}, "tool failed: The manager's reply has no content.", 1),
        (200, [], "bad reply: The manager's reply is not a JSON object.", 1),
        (503, {"detail": "busy"}, "HTTP 503: busy", 4),
        (200, {"status_code": 500, "detail": "broke"}, "HTTP 500: broke", 4),
        (500, {"detail": "Code execution timed out"}, "HTTP 500: Code execution timed out", 1),
    ],
)
async def test_failures_are_seen_and_only_passing_ones_retried(
    manager, status, body, error, attempts
):
    async with episode(**manager) as session:
        assert error_of(await call(session, "play", replies=[[status, body]])) == error
    assert calls["web.play"] == attempts


async def test_timeouts_are_retried_except_for_code(manager):
    replies = [[0, {}], [502, {}], [200, {"content": {"a": 1}}]]
    async with episode(**manager, tool_timeout=0.8) as session:
        assert await answer(session, "play", replies=replies) == '{"a": 1}'
        assert error_of(await call(session, "execute_code", replies=replies)).startswith("timeout")
    assert calls == {"web.play": 3, "code.execute_code": 1}


async def test_an_endless_reply_is_not_held(manager, monkeypatch):
    async with episode(**manager) as session:
        monkeypatch.setattr(manager_module, "MAX_REPLY_BYTES", 100)
        result = await call(session, "play", replies=[[200, {"content": "a" * 200}]])
    assert "The reply is over" in error_of(result)


async def test_a_manager_that_cannot_be_used_is_one_clear_error(manager):
    with pytest.raises(RollbookError, match=r"^MCP manager at .*HTTP 401: Bearer \*\*\* is not"):
        await start(**manager | {"mcp_auth_token": "a-wrong-token"})
    with pytest.raises(RollbookError, match=r"^MCP manager at .*connection attempts failed"):
        await start(mcp_manager_url=f"http://127.0.0.1:{free_port()}/mcpapi")
