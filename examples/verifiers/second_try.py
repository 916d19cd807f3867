"""A verifiers environment: the model does a sum, and gets one more try if it is wrong.

Nothing here knows of Rollbook. verifiers finds the taskset, the environment and the harness through
`__all__`, as it does in a published package.
"""

import re

import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire

__all__ = ["ChatHarness", "SecondTryEnv", "SumsTaskset"]


class Sum(vf.TaskData):
    total: int

    def is_answered_by(self, reply: str) -> bool:
        return re.findall(r"-?\d+", reply)[-1:] == [str(self.total)]


class SumTask(vf.Task[Sum]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        """A right first answer earns 1, and a right second one half of that."""
        return self.data.is_answered_by(trace.last_reply) / max(trace.num_turns, 1)


class SumsTaskset(vf.Taskset[SumTask, vf.TasksetConfig]):
    def load(self) -> list[SumTask]:
        sums = [(a, b) for a in range(2, 31) for b in range(1, min(a, 10))]
        rows = [Sum(prompt=f"What is {a} + {b}?", total=a + b) for a, b in sums]
        return [SumTask(row, self.config.task) for row in rows]


class SecondTryEnv(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task: SumTask, agents: vf.Agents) -> None:
        async with agents.agent.interaction(task) as interaction:
            first = await interaction.turn()
            if not first.terminated and not task.data.is_answered_by(first.last_reply):
                await interaction.turn("That is wrong. Try again.")


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """One request for each turn. verifiers' own harnesses install a program for that first."""

    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        _, prompt = self.resolve_prompt(data)
        turns = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as model:
            messages = [message_to_wire(turn) for turn in turns]
            await model.chat.completions.create(model=ctx.model, messages=messages)
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
