"""An agent on the stock `openai` client, with a tool of its own."""

import argparse
import json
import operator
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

import rollbook

MAX_TURNS = 2
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
CALCULATOR: Any = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Do arithmetic.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string"}},
            "required": ["expression"],
        },
    },
}


def calculator(expression: object) -> str:
    found = re.fullmatch(r"\s*(\d{1,9})\s*([-+*/])\s*(\d{1,9})\s*", str(expression))
    if not found or (found[2] == "/" and int(found[3]) == 0):
        return "error: write two whole numbers around one of + - * /"
    return f"{OPERATORS[found[2]](int(found[1]), int(found[3])):.15g}"


def solve(llm: openai.OpenAI, messages: list[Any]) -> str:
    """The agent itself, which knows nothing of Rollbook."""
    for _ in range(MAX_TURNS):
        reply = llm.chat.completions.create(model="policy", messages=messages, tools=[CALCULATOR])
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content or ""
        for call in message.tool_calls:
            result = calculator(json.loads(call.function.arguments).get("expression"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def reward(said: str, answer: Any) -> float:
    return float(re.findall(r"-?\d+", said)[-1:] == [str(answer)])


def play(run: rollbook.Client) -> None:
    for episode in run.episodes():
        with episode:
            llm = episode.openai()  # an openai.OpenAI whose base_url is the episode's
            episode.finish(reward(solve(llm, episode.messages), episode.task.answer))


def main(url: str, name: str, threads: int) -> None:
    with rollbook.Client(url, name) as run, ThreadPoolExecutor(threads) as pool:
        list(pool.map(play, [run] * threads))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--run", default="outside")
    parser.add_argument("--threads", type=int, default=32, help="episodes played at a time")
    arguments = parser.parse_args()
    main(arguments.url, arguments.run, arguments.threads)
