"""By default, no rollout sees another's tool state."""

import asyncio
import sys
from collections import Counter

import pytest
from fastapi import Cookie, FastAPI, Request, Response
from mcp.server.mcpserver import Context, MCPServer
from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from rollbook_core.errors import ConfigError
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.toolbox import open_toolbox
from tests.sampler.tools.support import answer, is_running, start
from tests.support.mcp_servers import serve_app, server_file, wire_server

pytestmark = pytest.mark.anyio

BOTH_WAYS = pytest.mark.parametrize(
    ("sharing", "expected"), [({}, "11221"), ({"tool_connections": "shared"}, "12345")]
)


async def counts(tool="count", **settings):
    """Have two rollouts count in turns, and then a third."""
    async with open_toolbox(ToolSettings(**settings)) as toolbox:
        async with toolbox.session() as a, toolbox.session() as b:
            seen = [await answer(session, tool) for session in (a, b, a, b)]
        async with toolbox.session() as later:
            return "".join([*seen, await answer(later, tool)])


def counting_app():
    server, by_session = MCPServer("counter", log_level="ERROR"), Counter()

    @server.tool()
    async def count(context: Context) -> str:
        session = context.request_context.request.headers.get("mcp-session-id")
        by_session[session] += 1
        return str(by_session[session])

    return server.streamable_http_app()


@BOTH_WAYS
async def test_a_stdio_server(tmp_path, sharing, expected):
    path = server_file(tmp_path, wire=wire_server())
    assert await counts(mcp_servers=path, **sharing) == expected


@BOTH_WAYS
async def test_an_http_server_that_keeps_state_by_session(sharing, expected):
    with serve_app(counting_app()) as url:
        assert await counts(mcp_manager_url=f"{url}/mcp", **sharing) == expected


async def test_a_server_of_the_protocol_without_sessions_can_still_be_used():
    inner = counting_app()

    async def app(scope, receive, send):
        if scope["type"] != "http" or "mcp-protocol-version" in Headers(scope=scope):
            return await inner(scope, receive, send)
        handshake = await Request(scope, receive).json()
        error = {"code": -32022, "message": "too old", "data": {"supported": ["2026-07-28"]}}
        refusal = JSONResponse({"jsonrpc": "2.0", "id": handshake["id"], "error": error}, 400)
        return await refusal(scope, receive, send)

    with serve_app(app) as url:
        assert len(await counts(mcp_manager_url=f"{url}/mcp")) == 5


@BOTH_WAYS
async def test_a_manager_that_keeps_state_by_cookie(sharing, expected):
    app = FastAPI()
    app.get("/mcpapi/tools")(lambda: {"tools": [{"function": {"name": "count"}}]})

    @app.post("/mcpapi/tool/count")
    def count(response: Response, seen: int = Cookie(0)):
        response.set_cookie("seen", str(seen + 1))
        return {"content": str(seen + 1)}

    with serve_app(app) as url:
        assert await counts(mcp_manager_url=f"{url}/mcpapi", **sharing) == expected


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "ledger").mkdir()
    (tmp_path / "ledger/__init__.py").write_text("")
    (tmp_path / "ledger/state.py").write_text("LINES = []")
    (tmp_path / "ledger/write.py").write_text(
        "from . import state\ndef count():\n    state.LINES.append(1)\n    return len(state.LINES)"
    )
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("ledger")]:
        del sys.modules[name]


@BOTH_WAYS
@pytest.mark.parametrize(
    "code",
    [
        "N = 0\ndef count():\n    global N\n    N += 1\n    return N",
        "SEEN = []\nasync def count():\n    SEEN.append(1)\n    return len(SEEN)",
        "from ledger.write import count",
        "import rollbook\nfrom ledger.write import count\nrollbook.train('never-read.yaml')",
        "def count():\n    import ledger.write\n    return ledger.write.count()",
        "import importlib\ncount = importlib.import_module('ledger.write').count",
        "from importlib import import_module as get\ncount = get('.write', 'ledger').count",
        "from .ledger.write import count",
    ],
)
async def test_a_python_function(project, code, sharing, expected):
    (project / "mine.py").write_text(code)
    assert await counts(tools="mine.py:count", **sharing) == expected


@BOTH_WAYS
async def test_a_function_whose_project_is_in_several_folders(project, sharing, expected):
    (project / "src").mkdir()
    (project / "ledger").rename(project / "src/ledger")
    sys.path.append(str(project / "src"))
    (project / "mine.py").write_text("from ledger.write import count")
    assert await counts(tools="mine.py:count", **sharing) == expected


async def test_a_rollouts_functions_share_their_module_and_everyones_libraries(project):
    (project / "mine.py").write_text(
        "import json\nfrom ledger.state import LINES\n"
        "def look():\n    return f'{len(LINES)} {id(json)}'"
    )
    settings = ToolSettings(tools=["ledger.write:count", "mine.py:look"])
    async with open_toolbox(settings) as toolbox, toolbox.session() as a, toolbox.session() as b:
        await answer(a, "count")
        library = id(sys.modules["json"])
        assert [await answer(each, "look") for each in (a, b)] == [f"1 {library}", f"0 {library}"]


async def test_a_module_that_cannot_run_twice_is_refused_at_the_start(project):
    (project / "mine.py").write_text("open('lock', 'x').close()\ndef count():\n    return 1")
    with pytest.raises(ConfigError, match=r"FileExistsError.*tool_connections to shared"):
        await start(tools="mine.py:count")


async def test_only_so_many_processes_run_at_once_and_rollouts_take_turns(tmp_path):
    path, pids, most = server_file(tmp_path, a=wire_server(), b=wire_server()), [], []

    async def rollout(order):
        async with toolbox.session() as session:
            for server in order:
                pids.append(await answer(session, f"{server}__pid"))
                most.append(sum(map(is_running, pids)))

    async with open_toolbox(ToolSettings(mcp_servers=path, max_tool_processes=1)) as toolbox:
        await asyncio.gather(*map(rollout, ["ab", "ba", "ab"]))
    assert (len(set(pids)), max(most)) == (6, 2)
