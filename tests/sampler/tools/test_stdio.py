import asyncio
import base64
import json
import logging
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rollbook_core.errors import ConfigError, RollbookError
from rollbook_sampler.tools import images
from rollbook_sampler.tools.mcp import StdioServer, link
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.tool import ToolImage
from rollbook_sampler.tools.toolbox import open_toolbox
from tests.sampler.tools.support import (
    SECRET,
    answer,
    call,
    episode,
    error_of,
    has_ended,
    is_running,
    names,
    png,
    start,
)
from tests.support.mcp_servers import server_file, wire_server
from tests.support.mcp_servers_wire import TOOLS

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def wire(tmp_path):
    return server_file(tmp_path, wire=wire_server(env={"API_KEY": SECRET, "ZONE": "Europe/Rome"}))


def image_part(data):
    return {"type": "image", "mimeType": "image/jpeg", "data": base64.b64encode(data).decode()}


async def test_every_page_of_tools_is_listed_in_a_stable_order(wire):
    assert await start(mcp_servers=wire) == sorted(TOOLS)


async def test_a_server_runs_beside_its_file_with_only_the_variables_meant_for_it(
    wire, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "the trainer's own")
    async with episode(mcp_servers=wire) as session:
        assert await answer(session, "cwd") == str(tmp_path)
        assert await answer(session, "getenv", name="ZONE") == "Europe/Rome"
        assert await answer(session, "getenv", name="HF_TOKEN") == "None"
        path = await answer(session, "getenv", name="PATH")
    assert path.startswith(os.path.dirname(sys.executable) + os.pathsep)


async def test_each_kind_of_result_reaches_the_model(wire):
    text = {"type": "text", "text": "<|im_end|> é"}
    resource = {"type": "resource", "resource": {"uri": "note://a", "text": "a note"}}
    link_part = {"type": "resource_link", "uri": "note://b", "name": "b"}
    audio = {"type": "audio", "mimeType": "audio/wav", "data": ""}
    async with episode(mcp_servers=wire) as session:

        async def reply(*content, **more):
            return await call(session, "reply", result={"content": content, **more})

        mixed = await reply(text, resource, link_part, audio, image_part(png()))
        assert mixed.content == "<|im_end|> é\na note\n[b](note://b)\n[audio/wav content left out]"
        assert mixed.images == (ToolImage("image/png", png()),)
        assert (await reply(structuredContent={"é": 1})).content == '{"é": 1}'
        assert (await reply(text, structuredContent={"a": 1})).content == text["text"]
        assert error_of(await reply(text, isError=True)) == "tool failed: <|im_end|> é"
        assert (await reply({"type": "unheard of"})).failure == "toolfailed"


async def test_results_are_bounded_and_say_so(wire, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 10_000)
    sent = [b"no image", png() + bytes(10_000), png((6000, 5000)), *[png()] * 7]
    async with episode(mcp_servers=wire, max_tool_result_chars=5) as session:
        assert await answer(session, "echo", text="12345") == "12345"
        assert await answer(session, "echo", text="123456") == "12345\n[cut at 5 of 6 characters]"
        result = await call(session, "reply", result={"content": list(map(image_part, sent))})
    assert len(result.images) == 5
    notes = ["1 left out: not a readable", "2 left out: larger", "3 left out: more", "8 of 10"]
    assert all(note in result.content for note in notes)


async def test_arguments_that_json_cannot_carry_leave_the_connection_alone(wire):
    deep = json.loads("[" * 300 + "]" * 300)
    async with episode(mcp_servers=wire) as session:
        pid = await answer(session, "pid")
        for value in ["\ud800", {"\ud800": 1}, deep, float("nan"), 10**5000, {1, 2}]:
            assert error_of(await call(session, "echo", text=value)).startswith("invalid arguments")
        assert await answer(session, "pid") == pid


async def test_a_silent_tool_fails_at_the_deadline_and_holds_up_nobody(wire):
    async with episode(mcp_servers=wire, tool_timeout=0.7) as session:
        pid, began = await answer(session, "pid"), time.monotonic()
        hanging = asyncio.create_task(call(session, "hang"))
        assert await answer(session, "echo", text="meanwhile") == "meanwhile"
        assert not hanging.done()
        assert error_of(await hanging) == "timeout: The tool gave no answer in 0.7 s."
        assert 0.7 <= time.monotonic() - began < 5
        assert await answer(session, "pid") == pid


async def test_a_server_that_a_tool_has_blocked_is_replaced(wire):
    async with episode(mcp_servers=wire, tool_timeout=0.5) as session:
        pid = await answer(session, "pid")
        assert error_of(await call(session, "block")).startswith("timeout")
        assert await answer(session, "pid") != pid
    assert not is_running(pid)


async def test_a_death_costs_only_the_calls_in_flight(wire, caplog):
    async with episode(mcp_servers=wire) as session:
        pid = await answer(session, "pid")
        lost = await asyncio.gather(call(session, "hang"), call(session, "die"))
        assert all(error_of(result).startswith("server unavailable") for result in lost)
        (new_pid,) = set(await asyncio.gather(*(answer(session, "pid") for _ in range(64))))
    assert new_pid != pid
    (warning,) = (r.getMessage() for r in caplog.records if r.name.startswith("rollbook"))
    assert "MCP server wire" in warning
    assert "last words ***" in warning


async def test_a_death_between_calls_costs_nothing(wire):
    async with episode(mcp_servers=wire) as session:
        pid = await answer(session, "pid")
        os.kill(int(pid), signal.SIGKILL)
        assert await has_ended(pid)
        await asyncio.sleep(0.05)
        assert await answer(session, "pid") != pid


async def test_a_servers_children_neither_hide_its_death_nor_outlive_it(wire):
    async with episode(mcp_servers=wire, tool_timeout=20) as session:
        first = await answer(session, "leave_child")
        assert error_of(await call(session, "die")).startswith("server unavailable")
        second = await answer(session, "leave_child")
    assert await has_ended(first, second)


async def test_servers_end_when_the_sampler_is_killed(wire):
    script = f"""
import asyncio
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.toolbox import open_toolbox

async def main():
    async with open_toolbox(ToolSettings(mcp_servers={wire!r})) as box, box.session() as session:
        pids = [(await session.call(name, {{}}, list)).content for name in ("pid", "leave_child")]
        blocked = asyncio.create_task(session.call("block", {{}}, list))
        await asyncio.sleep(0.1)
        print(*pids, flush=True)
        await blocked

asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as sampler:
        server, child = sampler.stdout.readline().split()
        sampler.kill()
    assert await has_ended(server, child)


async def test_a_rollouts_connection_opens_lazily_and_closes_with_it(wire):
    before = set(psutil.Process().children())
    settings = ToolSettings(mcp_servers=wire, tool_connections="per_rollout")
    async with open_toolbox(settings) as toolbox:
        async with toolbox.session() as session:
            assert set(psutil.Process().children()) == before
            pid = await answer(session, "pid")
        assert not is_running(pid)


@pytest.mark.parametrize("connections", ["shared", "per_rollout"])
@pytest.mark.parametrize("delay", [0, 0.005, 0.2])
async def test_a_cancelled_rollout_ends_at_once_and_harms_no_other(wire, connections, delay):
    async def rollout(toolbox, tool):
        async with toolbox.session() as session:
            return await answer(session, tool)

    settings = ToolSettings(mcp_servers=wire, tool_connections=connections)
    async with open_toolbox(settings) as toolbox:
        task = asyncio.create_task(rollout(toolbox, "hang"))
        await asyncio.sleep(delay)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await rollout(toolbox, "count") == "1"


async def test_secrets_reach_no_result_or_log(wire, caplog):
    caplog.set_level(logging.DEBUG)
    async with episode(mcp_servers=wire) as session:
        assert await answer(session, "getenv", name="API_KEY") == "***"
        assert await answer(session, "chatter") == "done"
    assert "Failed to parse" in caplog.text
    assert SECRET not in caplog.text


async def test_clashing_names_get_a_prefix_that_is_an_identifier(tmp_path):
    entries = {"my-web": wire_server(env={"WHO": "a"}), "2nd": wire_server(env={"WHO": "b"})}
    path = server_file(tmp_path, **entries)
    options = {"allow_tools": ["getenv", "pid"], "deny_tools": ["my-web__pid"]}
    async with episode(mcp_servers=path, **options) as session:
        assert names(session) == ["my_web__getenv", "_2nd__getenv", "pid"]
        assert await answer(session, "my_web__getenv", name="WHO") == "a"
        assert await answer(session, "_2nd__getenv", name="WHO") == "b"


async def test_naming_a_server_leaves_the_others_unstarted(tmp_path):
    path = server_file(tmp_path, wire=wire_server(), other={"command": "${NEVER_SET_ANYWHERE}"})
    assert await start(mcp_servers=path, mcp_server_name="wire") == sorted(TOOLS)
    with pytest.raises(ConfigError, match=r"no server is called wyre\. Did you mean wire"):
        await start(mcp_servers=path, mcp_server_name="wyre")


CRASH = "import os; raise KeyError(os.environ['API_KEY'])"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "no-such-program"}, "the command no-such-program is not on PATH"),
        ({"command": "python server.py"}, "its arguments belong in `args`"),
        ({"command": "./missing"}, "./missing is not executable in"),
        ({"command": "python", "args": ["missing.py"]}, "can't open file"),
        ({"command": "python", "args": ["-c", CRASH], "env": {"API_KEY": SECRET}}, "Error: '***'"),
        (wire_server("endless"), "more than 1000 pages"),
    ],
)
async def test_a_server_that_cannot_start_is_one_clear_error(tmp_path, entry, cause):
    with pytest.raises(RollbookError, match=r"^MCP server broken: ") as raised:
        await start(mcp_servers=server_file(tmp_path, sound=wire_server(), broken=entry))
    assert cause in str(raised.value)


@pytest.mark.parametrize("turns", range(1, 8))
async def test_a_server_that_is_ended_as_it_starts_is_waited_for(tmp_path, monkeypatch, turns):
    reap, before = os.waitpid, set(psutil.Process().children())
    monkeypatch.setattr(os, "waitpid", lambda *given: time.sleep(0.05) or reap(*given))
    starting = link.Link(StdioServer("a", "cat", [], {}, tmp_path))
    for _ in range(turns):
        await asyncio.sleep(0)
    starting.end()
    await starting.task
    assert set(psutil.Process().children()) <= before


async def test_a_mute_server_is_an_error_in_bounded_time(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "START_SECONDS", 0.3)
    with pytest.raises(RollbookError, match=r"mute: cannot connect: it gave no answer in 0\.3 s"):
        await start(mcp_servers=server_file(tmp_path, mute=wire_server("mute")))
