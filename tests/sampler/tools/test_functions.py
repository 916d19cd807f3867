import asyncio
import subprocess
import sys
import threading
from datetime import date
from functools import partial
from typing import Annotated, Literal

import numpy as np
import pytest
from PIL import Image
from pydantic import BaseModel, Field

from rollbook_core.errors import ConfigError
from rollbook_core.redaction import remember_variable
from rollbook_sampler.tools.python.functions import signature_of
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.toolbox import open_toolbox
from tests.sampler.tools.support import answer, call, episode, error_of, names, start

pytestmark = pytest.mark.anyio


class Place(BaseModel):
    city: str


def forecast(day: date, schema: Literal["C", "F"] = "C", _hours: Annotated[int, Field(le=24)] = 1):
    """Tell the weather.

    Args:
        day: The day
            to look at.
    """
    return [day.weekday(), schema, _hours]


class Tally:
    total = 0

    def add(self, amount: int):
        self.total += amount
        return self.total


async def test_there_may_be_no_tools_at_all():
    async with episode() as session:
        assert session.schemas == []
        assert error_of(await call(session, "add")) == "unknown tool: There is no tool add."


async def test_the_schema_comes_from_the_signature_and_docstring():
    properties = {
        "day": {"type": "string", "format": "date", "description": "The day to look at."},
        "schema": {"type": "string", "enum": ["C", "F"], "default": "C"},
        "_hours": {"type": "integer", "maximum": 24, "default": 1},
    }
    parameters = {"type": "object", "properties": properties, "required": ["day"]}
    function = {"name": "forecast", "description": "Tell the weather.", "parameters": parameters}
    async with episode([forecast]) as session:
        assert session.schemas == [{"type": "function", "function": function}]


async def test_arguments_are_checked_and_converted():
    async def visit(place: Place, nights: int = Field(2), **more):
        return f"{place.city} {nights} {more}"

    async with episode([forecast, visit]) as session:
        assert await answer(session, "forecast", day="2024-01-02", _hours="3") == '[1, "C", 3]'
        assert await answer(session, "visit", place={"city": "Pau"}, x=1) == "Pau 2 {'x': 1}"
        assert "day" in error_of(await call(session, "forecast"), "formaterror")
        assert "day: " in error_of(await call(session, "forecast", day="soon"))
        assert "days: " in error_of(await call(session, "forecast", day="2024-01-02", days=2))
        assert "empty name" in error_of(await call(session, " "), "formaterror")
        assert "Did you mean forecast?" in error_of(await call(session, "forcast"))


async def test_functions_are_loaded_by_name(tmp_path):
    (tmp_path / "mine.py").write_text("async def shout(text: str):\n    return text.upper()\n")
    async with episode(tools=[f"{tmp_path}/mine.py:shout", "textwrap:dedent"]) as session:
        assert await answer(session, "shout", text="a") == "A"
        assert await answer(session, "dedent", text="  a") == "a"


async def test_what_a_partial_fixes_is_not_the_models():
    async with episode([partial(forecast, schema="F")]) as session:
        assert await answer(session, "forecast", day="2024-01-01") == '[0, "F", 1]'
        assert "schema" in error_of(await call(session, "forecast", day="2024-01-01", schema="C"))


async def test_each_episode_has_its_own_methods_and_shares_their_schema():
    one, other = Tally(), Tally()
    assert signature_of(one.add) is signature_of(other.add)
    async with open_toolbox(ToolSettings(), has_environment=True) as toolbox:
        async with toolbox.session([one.add]) as a, toolbox.session([other.add]) as b:
            assert [await answer(each, "add", amount=2) for each in (a, b, a)] == ["2", "2", "4"]
        assert toolbox.schemas == []


@pytest.mark.parametrize(
    ("value", "shown", "num_images"),
    [
        (None, "null", 0),
        ({"at": Place(city="Pau"), "n": np.arange(2)}, '{"at": {"city": "Pau"}, "n": [0, 1]}', 0),
        (date(2024, 1, 2), "2024-01-02", 0),
        ("half \ud800", "half ?", 0),
        (("a caption", Image.new("CMYK", (2, 2))), "a caption", 1),
    ],
)
async def test_any_returned_value_can_be_shown(value, shown, num_images):
    def give():
        return value

    async with episode([give]) as session:
        result = await call(session, "give")
    assert (result.content, len(result.images), result.failure) == (shown, num_images, None)


@pytest.mark.parametrize("kind", [ValueError, TimeoutError, SystemExit, asyncio.CancelledError])
async def test_an_exception_goes_back_to_the_model(kind):
    def plain():
        raise kind("why")

    async def awaited():
        raise kind("why")

    async with episode([plain, awaited]) as session:
        for name in names(session):
            assert error_of(await call(session, name)) == f"{kind.__name__}: why"


async def test_blocking_functions_run_side_by_side():
    everyone = threading.Barrier(64, timeout=20)

    def meet():
        return everyone.wait()

    async with episode([meet]) as session:
        places = await asyncio.gather(*(answer(session, "meet") for _ in range(64)))
    assert sorted(map(int, places)) == list(range(64))


async def test_the_deadline_holds_for_a_function_that_ignores_cancellation():
    released = asyncio.Event()

    async def stubborn():
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            await released.wait()

    async with episode([stubborn], tool_timeout=0.05) as session:
        assert error_of(await call(session, "stubborn")).startswith("timeout")
    released.set()


def test_a_function_that_never_returns_does_not_block_exit():
    script = """
import asyncio, sys, threading
from rollbook_sampler.tools.settings import ToolSettings
assert not {"mcp", "torch", "httpx", "httpx2"} & sys.modules.keys()
from rollbook_sampler.tools.toolbox import open_toolbox

def stuck():
    threading.Event().wait()

async def main():
    async with open_toolbox(ToolSettings(tool_timeout=0.05)) as box, box.session([stuck]) as s:
        print((await s.call("stuck", {}, list)).failure)

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"toolfailed\n"


async def test_a_function_that_cannot_be_a_tool_is_refused():
    def opaque(thread: threading.Thread): ...
    def unresolved(value: "Missing"): ...  # noqa: F821
    def unnamed(value, /): ...

    for function in (opaque, unresolved, unnamed):
        with pytest.raises(ConfigError, match=f"{function.__name__} cannot be a tool"):
            await start([function])
    with pytest.raises(ConfigError, match="lambda"):
        await start([lambda: 1])


async def test_a_result_keeps_a_variables_address_but_not_what_may_be_a_key():
    def look(fail: bool):
        if fail:
            raise OSError(text)
        return text

    remember_variable("SITE", "http://localhost:8080")
    remember_variable("TEAM", "c4f9a2c71")
    text = "http://localhost:8080/c4f9a2c71"
    async with episode([look]) as session:
        assert await answer(session, "look", fail=False) == "http://localhost:8080/${TEAM}"
        assert error_of(await call(session, "look", fail=True)) == "OSError: ${SITE}/${TEAM}"
