import asyncio
import io
import json
import time
from contextlib import asynccontextmanager

import psutil
from PIL import Image

from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.toolbox import open_toolbox

SECRET = "s3cr3t-value-42"


@asynccontextmanager
async def episode(functions=(), **settings):
    opening = open_toolbox(ToolSettings(**settings), has_environment=bool(functions))
    async with opening as toolbox, toolbox.session(functions) as session:
        yield session


async def start(functions=(), **settings):
    """Open the tools and return their names."""
    async with episode(functions, **settings) as session:
        return names(session)


async def call(session, tool, /, **arguments):
    return await session.call(tool, arguments, list)


async def answer(session, tool, /, **arguments):
    result = await call(session, tool, **arguments)
    assert result.failure is None, result.content
    return result.content


def error_of(result, kind="toolfailed"):
    assert result.failure == kind
    content = json.loads(result.content)
    assert content.keys() == {"error", "detail"}
    return f"{content['error']}: {content['detail']}"


def names(session):
    return [schema["function"]["name"] for schema in session.schemas]


def png(size=(2, 2)):
    data = io.BytesIO()
    Image.new("1", size).save(data, "PNG")
    return data.getvalue()


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def has_ended(*pids):
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return not any(map(is_running, pids))
