"""Real OpenEnv servers, each under its own path. This runs in .tools/openenv, on a given socket."""

import os
import random
import socket
import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)


class Said(Action):
    message: str


class Move(Action):
    steps: int
    direction: str


class Seen(Observation):
    text: str = ""


class Report(Observation):
    position: int = 0
    hint: str = ""


class Guess(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, highest=9):
        self.secret, self.tries = random.Random(seed).randint(1, highest), 0
        return Seen(text=f"Seed {seed}, up to {highest}.", metadata={"secret": self.secret})

    def step(self, action):
        self.tries += 1
        if action.message == "raise":
            raise RuntimeError("the disk is full")
        if action.message == "die":
            os._exit(1)
        if action.message == str(self.secret):
            return Seen(text="Right.", reward=1.0, done=True)
        return Seen(text=f"Try {self.tries} was wrong.", reward=-0.25)


class Walk(Environment):
    state = State()

    def reset(self):
        return Report(hint="Go east.")

    def step(self, action):
        return Report(position=action.steps, reward=action.direction == "east", done=True)


class Safe(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, self.dial = FastMCP("safe"), 0

        @tools.tool
        def turn(clicks: int) -> str:
            """Turn the dial."""
            if clicks == 666:
                os._exit(1)
            if clicks < 0:
                raise ValueError("it only turns one way")
            self.dial += clicks
            return f"The dial is at {self.dial}."

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation()

    async def step_async(self, action):
        seen = await super().step_async(action)
        if isinstance(action, CallToolAction) and not seen.error:
            seen.reward, seen.done = (1.0, True) if self.dial == 5 else (-0.25, False)
        return seen

    def _step_impl(self, action, **_):
        raise ValueError("only tools")


app = FastAPI()
app.mount("/guess", create_fastapi_app(Guess, Said, Seen, max_concurrent_envs=8))
app.mount("/alone", create_fastapi_app(Guess, Said, Seen))
app.mount("/walk", create_fastapi_app(Walk, Move, Report))
app.mount(
    "/safe", create_fastapi_app(Safe, CallToolAction, CallToolObservation, max_concurrent_envs=8)
)
# A server that dies is replaced at once, which spares the tests the seconds of a new start.
listener = socket.socket(fileno=int(sys.argv[1]))
while True:
    if (child := os.fork()) == 0:
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
        os._exit(0)
    os.waitpid(child, 0)
