"""Plays a verifiers environment as a run's external agent.

verifiers cannot be installed beside Rollbook, so this runs in an environment of its own, and calls
the REST API with plain HTTP. From the repository's root:

    scripts/install-environments
    .tools/verifiers/bin/python examples/verifiers/agent.py tasks > tasks.jsonl
    rollbook train examples/verifiers/verifiers.yaml
    rollbook serve --dir runs/verifiers
    .tools/verifiers/bin/python examples/verifiers/agent.py play

`--env FILE` takes the `[env]` table of another verifiers config, in place of the example's.
"""

import argparse
import asyncio
import json
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

import httpx
import verifiers.v1 as vf

TOKEN_VARIABLE = "ROLLBOOK_API_TOKEN"  # needed only if the service has tokens
WAIT_SECONDS, HEARTBEAT_SECONDS = 30, 15
OVER = 410  # the run has ended, or the episode has


def write_tasks(env: vf.Env) -> None:
    """The run picks the tasks and holds some out, so it needs a row for each."""
    if not env.taskset.bounded:
        sys.exit("This taskset has no end, so its tasks cannot be written to a file.")
    for task in env.taskset:
        prompt = task.data.prompt_text or task.data.name or f"Task {task.data.idx}"
        print(json.dumps({"prompt": prompt, "verifiers_task": task.hash}))


async def play(env: vf.Env, task: vf.Task, base_url: str) -> dict[str, object]:
    """Return what to end the episode with. A failure is an error, and never a reward of 0."""
    client = vf.EvalClientConfig(base_url=base_url, api_key_var=TOKEN_VARIABLE)
    async with env.serving():  # for each episode, as it keeps a client for each base URL
        episode = await env.run_episode(task, vf.ModelContext("policy", client))
    if episode.ok:
        return {"reward": sum(trace.reward for trace in episode.traces) / len(episode.traces)}
    errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
    return {"error": "; ".join(f"{e.type}: {e.message}" for e in errors)[:2000] or "it failed"}


async def keep_alive(run: httpx.AsyncClient, episode_id: int) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        await run.post(f"episodes/{episode_id}/heartbeat")


async def work(run: httpx.AsyncClient, env: vf.Env, tasks: dict[str, vf.Task]) -> None:
    """Play one episode after another, until the run ends."""
    while (offer := await run.post("episodes", json={"wait": WAIT_SECONDS})).status_code != OVER:
        if offer.raise_for_status().status_code == httpx.codes.NO_CONTENT:
            continue
        episode = offer.json()
        if task := tasks.get(episode["task"]["columns"].get("verifiers_task")):
            beating = asyncio.create_task(keep_alive(run, episode["episode_id"]))
            try:
                ending = await play(env, task, episode["base_url"])
            finally:
                beating.cancel()
        else:
            ending = {"error": "the taskset has no such task; write the task file again"}
        ended = await run.post(f"episodes/{episode['episode_id']}/end", json=ending)
        if ended.status_code != OVER:
            ended.raise_for_status()


async def play_all(config: vf.EnvConfig, url: str, name: str, workers: int) -> None:
    envs = [vf.load_environment(config) for _ in range(workers)]
    tasks = {task.hash: task for task in envs[0].taskset}
    token = os.environ.get(TOKEN_VARIABLE)
    options: dict[str, Any] = {"headers": {"Authorization": f"Bearer {token}"}} if token else {}
    base_url = f"{url.rstrip('/')}/v1/runs/{name}/"
    async with httpx.AsyncClient(base_url=base_url, timeout=4 * WAIT_SECONDS, **options) as run:
        await asyncio.gather(*(work(run, env, tasks) for env in envs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("command", choices=["tasks", "play"])
    parser.add_argument("--env", type=Path, default=Path(__file__).with_name("second_try.toml"))
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of `rollbook serve`")
    parser.add_argument("--run", default="verifiers")
    parser.add_argument("--workers", type=int, default=32, help="episodes at a time")
    arguments = parser.parse_args()
    config = vf.resolve_env_config(tomllib.loads(arguments.env.read_text())["env"])
    if arguments.command == "tasks":
        write_tasks(vf.load_environment(config))
    else:
        asyncio.run(play_all(config, arguments.url, arguments.run, arguments.workers))


if __name__ == "__main__":
    main()
