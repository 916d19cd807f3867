import pytest
from pydantic import ValidationError

from rollbook_core.errors import ConfigError
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.toolbox import open_toolbox
from tests.sampler.tools.support import SECRET, answer, call, episode, error_of, names, start

pytestmark = pytest.mark.anyio

HISTORY = [{"role": "user", "content": "first"}, {"role": "assistant", "content": "second"}]


def read_file(path: str = ""):
    return "read"


def read_page(request=None):
    return "page"


def compact(messages: list[dict], tools: list | None = None):
    messages.pop()
    return {"messages": messages, "chosen_tools": tools, "note": "done"}


FUNCTIONS = [read_file, read_page, compact]


async def test_a_hidden_tool_cannot_be_called_under_any_name():
    async with episode(FUNCTIONS, allow_tools="read_*", deny_tools="*_file") as session:
        assert names(session) == ["read_page"]
        for name in ("read_file", "env__read_file", "env.read_file", "compact"):
            assert error_of(await call(session, name)).startswith("unknown tool")


async def test_denied_arguments_are_found_at_any_depth():
    async with episode(FUNCTIONS, deny_arguments=["answers.test", "solution*.json"]) as session:
        for request in ["see ANSWERS.test/a", {"a": ["\nsolutions/1.json"]}, {"answers.test": 1}]:
            assert error_of(await call(session, "read_page", request=request)).startswith("refused")
        assert await answer(session, "read_page", request="answers-test") == "page"


async def test_a_renamed_tool_has_only_its_new_name():
    async with episode(FUNCTIONS, rename_tools={"read_file": "Open"}) as session:
        assert names(session) == ["Open", "read_page", "compact"]
        assert await answer(session, "Open") == "read"
        assert (await call(session, "read_file")).failure == "toolfailed"


async def test_an_environments_function_may_clash_with_another():
    shown = await start([read_file], tools=[f"{__file__}:read_file"])
    assert shown == ["python__read_file", "env__read_file"]


async def test_only_a_history_tool_gets_the_history_and_may_replace_it():
    options = {"rename_tools": {"read_page": "Page"}, "deny_tools": "read_file"}
    chosen = ["read_file", {"function": {"name": "read_page"}}, "unknown"]
    async with episode(FUNCTIONS, history_tools="compact", **options) as session:
        parameters = session.schemas[-1]["function"]["parameters"]
        assert (list(parameters["properties"]), parameters["required"]) == (["tools"], [])
        result = await session.call("compact", {"tools": chosen, "messages": []}, lambda: HISTORY)
    assert (result.messages, result.chosen_tools) == (HISTORY[:1], ["Page"])
    assert result.content == '{"note": "done"}'
    assert len(HISTORY) == 2

    async with episode(FUNCTIONS) as session:
        assert (await session.call("compact", {}, lambda: HISTORY)).failure == "formaterror"
        result = await call(session, "compact", messages=HISTORY, tools=["compact"])
    assert (result.messages, result.chosen_tools, result.failure) == (None, None, None)
    assert "chosen_tools" in result.content


async def test_a_malformed_replacement_fails_the_call():
    async with episode(FUNCTIONS, history_tools="compact") as session:
        assert "`messages`" in error_of(await session.call("compact", {}, lambda: [{}, {}]))
        result = await session.call("compact", {"tools": [1]}, lambda: HISTORY)
    assert "`chosen_tools`" in error_of(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deny_tools": "read_fiel"}, "deny_tools: read_fiel matches no tool. Did you mean read_f"),
        ({"allow_tools": ["read_*", "py*"]}, "py* matches no tool. The tools are: read_file, read"),
        ({"history_tools": "x"}, "history_tools: x matches no tool"),
        ({"rename_tools": {"x": "y"}}, "rename_tools: x matches no tool"),
        ({"rename_tools": {"read_file": "x", "read_page": "x"}}, "would both be called x"),
        ({"deny_tools": "*"}, "leave no tool to call"),
    ],
)
async def test_an_option_that_fits_no_tool_stops_the_start(options, message):
    tools = [f"{__file__}:read_file", f"{__file__}:read_page"]
    with pytest.raises(ConfigError) as at_open:
        async with open_toolbox(ToolSettings(tools=tools, **options)):
            pass
    with pytest.raises(ConfigError) as at_first_episode:
        await start(FUNCTIONS[:2], **options)
    assert message in str(at_open.value)
    assert message in str(at_first_episode.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mcp_auth_token": SECRET, "mcp_servers": "a.json"}, "mcp_auth_token has no effect"),
        ({"mcp_server_name": "a", "mcp_manager_url": "http://localhost/mcp"}, "has no effect"),
        ({"max_tool_processes": 2, "mcp_manager_url": "http://localhost/mcp"}, "no effect"),
        ({"mcp_manager_url": "localhost:8000"}, "must be a URL"),
        ({"mcp_manager_url": f"http://me:{SECRET}@localhost/mcp"}, "use mcp_auth_token"),
        ({"mcp_manager_url": "http://localhost", "mcp_auth_token": f"{SECRET}\na"}, "one line"),
        ({"tools": ["calculator"]}, "file.py:function"),
        ({"tools": ["a:b", "a:b"]}, "listed twice"),
    ],
)
def test_bad_settings_are_refused_without_their_secrets(options, message):
    with pytest.raises(ValidationError, match=message) as raised:
        ToolSettings(**options)
    assert SECRET not in str(raised.value)
