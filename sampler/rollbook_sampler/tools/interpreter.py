"""The built-in `python` tool: the model's own code, run in a sandbox that lasts one episode."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollbook_core.sandbox import SandboxSettings, open_sandbox
from rollbook_core.sandbox.interpreter import Cell, new_interpreter
from rollbook_sampler.tools.session import Run
from rollbook_sampler.tools.settings import PYTHON_TOOL, ToolSettings
from rollbook_sampler.tools.tool import Arguments, CallError, Tool, ToolOutput

_TIMEOUT = 10
_DESCRIPTION = (
    "Run Python code. Returns what it prints, and the value of its last line. Variables and files "
    "are kept for later calls. There is no network."
)
_PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The code to run."}},
    "required": ["code"],
}


class PythonTool:
    def __init__(self, settings: ToolSettings) -> None:
        self.sandbox = open_sandbox(settings.sandbox or SandboxSettings())
        self.tool = Tool("sandbox", PYTHON_TOOL, _DESCRIPTION, _PARAMETERS, self)
        self._timeout = min(settings.python_timeout or _TIMEOUT, settings.tool_timeout)

    @asynccontextmanager
    async def for_episode(self, run_others: Run) -> AsyncIterator[Run]:
        """Yield what runs an episode's calls: ours in an interpreter of its own, in their order."""
        interpreter, lock = new_interpreter(self.sandbox), asyncio.Lock()

        async def run(tool: Tool, arguments: Arguments) -> ToolOutput:
            if tool.source is not self:
                return await run_others(tool, arguments)
            if not isinstance(code := arguments["code"], str) or len(arguments) > 1:
                raise CallError(
                    "invalid arguments", "It takes only `code`, a string.", "formaterror"
                )
            async with lock:
                return self._output(await interpreter.run(code, self._timeout))

        try:
            yield run
        finally:
            await interpreter.close()

    def _output(self, cell: Cell) -> ToolOutput:
        output = cell.output.rstrip()
        if not cell.limit and not cell.has_lost_state:
            return ToolOutput(output or "(no output)")
        limits = self.sandbox.settings
        sentences = {
            "time": f"The code was stopped after {self._timeout:g} s.",
            "memory": f"The code used more than {limits.max_memory_mb} MB of memory.",
            "output": f"The code printed more than {limits.max_output_mb} MB.",
            None: "Python ended.",
        }
        detail = [
            sentences[cell.limit],
            "All variables and files are lost." if cell.has_lost_state else "",
            output and f"It printed:\n{output}",
        ]
        error = "timeout" if cell.limit == "time" else "tool failed"
        raise CallError(error, " ".join(filter(None, detail)))
