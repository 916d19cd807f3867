import pytest

from tests.sampler.tools.support import answer, call, episode, error_of, names
from tests.support.mcp_servers import CALCULATOR_FILE, calculator_over_http

pytestmark = pytest.mark.anyio

ANSWERS = {
    "48+24": "72",
    "144/2.0": "72",
    " 1 /\n2 ": "0.5",
    "0.1+0.2": "0.3",
    "1/3*3": "1",
    "2/3": "0.666666666667",
    "10**15/3": "333333333333333.33",
    "-(2+3)*.5": "-2.5",
    "-0.0": "0",
    "1e3+7//2+7%4": "1006",
    "2*3^2": "18",
    "2**-20": "0.00000095367431640625",
    "2**100": str(2**100),
    "16**.5": "4",
}
REFUSALS = {
    "1/0": "division by zero",
    "0**-1": "division by zero",
    "9**9**9": "digits",
    "1e999999999": "digits",
    "10**200*10**200": "digits",
    "1+" * 300 + "1": "characters",
    "(" * 240 + "1" + ")" * 240: "only numbers",
    "(-4)**.5": "negative",
    **dict.fromkeys(["", "2+", "abs(1)", "x", "'a'*9", "True+1", "1,000", "1j", "1<<9"], "only"),
}


async def test_the_example_file_starts_an_exact_calculator():
    async with episode(mcp_servers=str(CALCULATOR_FILE)) as session:
        assert names(session) == ["calculator"]
        for expression, expected in ANSWERS.items():
            assert await answer(session, "calculator", expression=expression) == expected
        for expression, cause in REFUSALS.items():
            assert cause in error_of(await call(session, "calculator", expression=expression))


async def test_the_calculator_serves_http():
    with calculator_over_http() as entry:
        async with episode(mcp_manager_url=entry["url"]) as session:
            assert await answer(session, "calculator", expression="6*7") == "42"
