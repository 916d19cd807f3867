"""Tools and environments, as a user would write them."""

import sqlite3
import time
from functools import cached_property

import numpy as np


def add(a: int, b: int) -> int:
    return a + b


def echo(text: str) -> str:
    return text


def ping() -> str:
    return "<|end|>pong"


def page(size: int) -> str:
    return "x" * size


def broken() -> str:
    raise ValueError("out of order")


def picture():
    from PIL import Image

    return ["a cat", Image.new("RGB", (2, 2))]


def forget(messages: list) -> dict:
    """Keep the question and the newest reply."""
    return {"messages": [messages[0], messages[-1], {"role": "user", "content": "<|end|>Go on"}]}


def choose() -> dict:
    return {"chosen_tools": ["add"]}


class Counter:
    """Reach the target, by saying "up" or by calling `jump`."""

    closed = 0

    def reset(self, target, seed):
        self.value, self.target = 0, target
        return f"Reach {target}. <|end|> {seed}"

    def jump(self, by: int) -> int:
        self.value += by
        return self.value

    async def step(self, reply):
        self.value += reply == "up"
        return f"At {self.value}", 0.25, self.value >= self.target

    def get_reward(self):
        return self.value

    def close(self):
        Counter.closed += 1


class Chatter:
    def step(self, reply):
        letters = sum(c.isascii() and c.isalpha() for c in reply)
        return f"You wrote {len(reply)}.", letters / 8, False


class Faulty:
    def reset(self, fault):
        self.fault = fault
        if fault == "reset":
            raise OSError("no simulator")

    def step(self, reply):
        if self.fault == "hang":
            time.sleep(30)
        return {"shape": "just text", "nan": ("ok", float("nan"), False)}[self.fault]


class Database:
    @cached_property
    def connection(self):
        return sqlite3.connect(":memory:")

    def reset(self):
        self.connection.execute("CREATE TABLE t AS SELECT 7 AS x")

    def query(self, sql: str):
        return self.connection.execute(sql).fetchone()[0]

    def stall(self):
        time.sleep(30)

    def get_reward(self):
        return np.bool_(True)
