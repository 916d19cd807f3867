import asyncio

import psutil
import pytest
from pydantic import ValidationError

from rollbook_core.sandbox import SandboxError
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.toolbox import open_toolbox
from tests.sampler.tools.support import answer, call, episode, error_of, start
from tests.support.sandboxes import fusion_server, needs_bubblewrap, processes_below

pytestmark = needs_bubblewrap
PYTHON = {"tools": ["python"], "python_timeout": 60}


@pytest.fixture(params=["bubblewrap", "server"])
def settings(request):
    if request.param == "bubblewrap":
        yield PYTHON | {"tool_connections": "shared"}
    else:
        with fusion_server() as server:
            yield PYTHON | {"sandbox": {"url": server.url}}


def test_state_lasts_for_one_episode(settings):
    async def main():
        async with (
            open_toolbox(ToolSettings(**settings)) as toolbox,
            toolbox.session() as one,
            toolbox.session() as other,
        ):
            code = "import random\nx = random.random()\nopen('f', 'w').write('é')\nprint(x)\n1 / 0"
            drawn, *trace = (await answer(one, "python", code=code)).split("\n")
            assert trace[1:3] == ['  File "<call 1>", line 5, in <module>', "    1 / 0"]
            assert await answer(one, "python", code="x, open('f').read()") == f"({drawn}, 'é')"
            assert await answer(one, "python", code="len(str(10**5000))") == "5001"
            code = "import os; 'x' in dir(), os.path.exists('f')"
            assert await answer(other, "python", code=code) == "(False, False)"

    asyncio.run(main())


def test_processes_are_frozen_between_calls_and_end_with_the_episode():
    async def main():
        before = processes_below()
        async with episode(**PYTHON) as session:
            code = "import os\nif not os.fork():\n    while True: pass"
            assert await answer(session, "python", code=code) == "(no output)"
            processes = processes_below() - before
            async with asyncio.timeout(30):
                while sum(each.status() == psutil.STATUS_STOPPED for each in processes) < 2:
                    await asyncio.sleep(0.01)
        assert not any(each.is_running() for each in processes)

    asyncio.run(main())


def test_code_that_takes_too_long_is_interrupted():
    async def main():
        async with episode(tools=["python"], python_timeout=0.1) as session:
            return error_of(await call(session, "python", code="while True: pass"))

    assert asyncio.run(main()).startswith("timeout: The code was stopped after 0.1 s.")


def test_the_model_is_told_of_a_limit_and_of_lost_state():
    async def main():
        async with episode(**PYTHON, sandbox={"max_output_mb": 1}) as session:

            async def failure(code):
                return error_of(await call(session, "python", code=code))

            # This brings the time limit forward, without a race.
            code = "import os, signal; x = 1; print('so far'); os.kill(os.getpid(), signal.SIGALRM)"
            assert (await failure(code)).endswith("stopped after 60 s. It printed:\nso far")
            assert await answer(session, "python", code="x") == "1"
            assert "more than 1 MB. All variables" in await failure("print('x' * 2**21)")
            assert "Python ended. All variables" in await failure("import os; os._exit(1)")
            assert await answer(session, "python", code="'x' in dir()") == "False"
            assert "only `code`" in error_of(await call(session, "python", code=1), "formaterror")

    asyncio.run(main())


def test_the_tool_is_refused_where_code_cannot_be_isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="apt-get install bubblewrap"):
        asyncio.run(start(**PYTHON))


def test_its_options_need_the_tool():
    with pytest.raises(ValidationError, match="sandbox has no effect unless tools has python"):
        ToolSettings(sandbox={"max_processes": 8})
