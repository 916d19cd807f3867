"""One agent in each of five libraries, given nothing but an episode's base URL and key.

Each has a calculator, and all but smolagents ask for typed output. They play the run in
frameworks.yaml in turn. Their own telemetry is switched off here.
"""

import argparse
import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")

import agents
import anthropic
import openai
import pydantic_ai
import smolagents
from langchain.agents import create_agent
from langchain.agents.structured_output import StructuredOutputError
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from pydantic import BaseModel, ValidationError
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import rollbook

MODEL, MAX_TURNS = "policy", 3
# What the libraries raise when the model has got it wrong. That is a reward of 0, and no failure.
MISTAKES = (
    agents.AgentsException,
    pydantic_ai.UnexpectedModelBehavior,
    pydantic_ai.UsageLimitExceeded,
    GraphRecursionError,
    StructuredOutputError,
    openai.LengthFinishReasonError,
    ValidationError,
)


class Answer(BaseModel):
    total: int


def add(a: int, b: int) -> str:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return str(a + b)


def with_openai_agents(base_url: str, key: str, question: str) -> object:
    async def solve() -> object:
        async with openai.AsyncOpenAI(base_url=base_url, api_key=key) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            agent = agents.Agent("Adder", tools=[agents.function_tool(add)], output_type=Answer)
            result = await agents.Runner.run(
                agent, question, max_turns=MAX_TURNS, run_config=config
            )
        return result.final_output.total

    return asyncio.run(solve())


def with_pydantic_ai(base_url: str, key: str, question: str) -> object:
    async def solve() -> object:
        model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=base_url, api_key=key))
        async with pydantic_ai.Agent(model, tools=[add], output_type=Answer) as agent:
            limits = pydantic_ai.UsageLimits(request_limit=MAX_TURNS)
            return (await agent.run(question, usage_limits=limits)).output.total

    return asyncio.run(solve())


def with_langchain(base_url: str, key: str, question: str) -> object:
    model = ChatOpenAI(model=MODEL, base_url=base_url, api_key=key)
    agent = create_agent(model, [add], response_format=Answer)
    state = agent.invoke({"messages": [question]}, {"recursion_limit": 2 * MAX_TURNS})
    return getattr(state.get("structured_response"), "total", None)


def with_smolagents(base_url: str, key: str, question: str) -> object:
    model = smolagents.OpenAIModel(MODEL, api_base=base_url, api_key=key)
    agent = smolagents.ToolCallingAgent([smolagents.tool(add)], model, verbosity_level=-1)
    return agent.run(question, max_steps=MAX_TURNS - 1)


def with_anthropic(base_url: str, key: str, question: str) -> object:
    with anthropic.Anthropic(base_url=base_url, api_key=key) as client:
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=1024,
            messages=[{"role": "user", "content": question}],
            tools=[anthropic.beta_tool(add)],
            output_format=Answer,
            max_iterations=MAX_TURNS,
        )
        return getattr(runner.until_done().parsed_output, "total", None)


AGENTS: list[Callable[[str, str, str], object]] = [
    with_openai_agents,
    with_pydantic_ai,
    with_langchain,
    with_smolagents,
    with_anthropic,
]


def play(run: rollbook.Client) -> None:
    for episode in run.episodes():
        with episode:
            solve = AGENTS[episode.group_id % len(AGENTS)]  # the same for a whole group
            try:
                total = solve(episode.base_url, episode.api_key, str(episode.task.prompt))
            except MISTAKES:
                total = None
            episode.finish(float(str(total) == str(episode.task.answer)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--run", default="frameworks")
    parser.add_argument("--threads", type=int, default=20, help="episodes played at a time")
    arguments = parser.parse_args()
    threads = arguments.threads
    with rollbook.Client(arguments.url, arguments.run) as run, ThreadPoolExecutor(threads) as pool:
        list(pool.map(play, [run] * threads))
