"""Whole runs that are fed and played over HTTP."""

import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import rollbook
from rollbook_core.errors import ConflictError
from rollbook_storage.runs import lifecycle
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.servers import on_store
from tests.support.service import serving
from tests.support.vision import encoded, film, noise

EXAMPLE = Path(__file__).parents[3] / "examples" / "outside"
TRAINED = "FROM trajectories JOIN tasks USING (task_id) WHERE trained_step > 0"
NO_FILES = ["data.train=null", "data.eval=null", "data.wait_for_tasks=true"]


@contextmanager
def beside_the_run(project, work, settings=None):
    """Call `work` with a client once the run has started. If it fails, the run is stopped."""

    def guarded():
        run = store.ensure_run("toy")
        while run.row().status == "created" and not is_over:
            time.sleep(0.05)
        try:
            with rollbook.Client(url, "toy") as client:
                work(client)
        except BaseException:
            with suppress(ConflictError):
                lifecycle.stop(run, "the test failed")
            raise

    folder, is_over = project.folder / "runs" / "toy", False
    store = Store(settings or StoreSettings(), folder, create=True)
    with store, serving(store) as url, ThreadPoolExecutor(1) as thread:
        working = thread.submit(guarded)
        try:
            yield
        finally:
            is_over = True
            working.result()


def test_a_run_without_a_file_trains_on_what_is_posted_and_waits_for_more(project):
    def feed(client):
        client.add_tasks({"prompt": f"First {n}"} for n in range(3))
        while not any("tasks" in (w.waiting_for or "") for w in client.info().workers) or not list(
            client.steps()
        ):
            time.sleep(0.05)
        client.pause()
        client.add_tasks({"prompt": f"Later {n}", "priority": n} for n in range(5))
        paused = ("learner", "the run to be resumed")
        while paused not in [(w.role, w.waiting_for) for w in client.info().workers]:
            time.sleep(0.05)
        client.resume()

    with beside_the_run(project, feed):
        project.train(*NO_FILES, "learner.max_steps=2", "learner.max_replaced_groups=0")
    trained = f"SELECT DISTINCT trained_step, prompt {TRAINED}"
    assert sorted(project.sql(trained)) == [(1, f"First {n}") for n in range(3)] + [
        (2, f"Later {n}") for n in (2, 3, 4)
    ]
    assert project.value("SELECT count(*) FROM tasks WHERE status = 'unused'") == 2
    assert project.sql("SELECT step FROM metrics WHERE name = 'seconds/paused'") == [(2,)]


@pytest.mark.cluster
def test_the_example_agent_is_trained(project, new_server_store):
    agent, settings = runpy.run_path(str(EXAMPLE / "agent.py")), new_server_store()
    # A random model solves no sum, but it can learn to answer in letters.
    agent["play"].__globals__["reward"] = lambda said, _: (
        sum(c.isascii() and c.isalpha() for c in said) / 8
    )

    def play(client):
        agent["main"](client.url.partition("/v1")[0], "toy", 8)

    with beside_the_run(project, play, settings):
        own = [
            "sampler.outside_agents=true",
            "sampler.tool_call_parser=pythonic",
            "rewards=[environment]",
        ]
        project.train(
            *own,
            "learner.max_steps=6",
            "data.max_eval_tasks=24",
            "sampler.max_staleness=1",
            *on_store(settings),
        )
    url = settings.database_url
    (before, _), (after, tasks) = project.sql(
        "SELECT reward, tasks FROM evals ORDER BY step", url=url
    )
    assert (tasks, after > before + 0.1) == (24, True)
    steps, gap, staleness = project.sql(
        "SELECT count(*), max(logprob_gap), max(max_staleness) FROM steps", url=url
    )[0]
    assert (steps, gap < 1e-4, staleness <= 1) == (6, True, True)


@pytest.mark.cluster
def test_posted_media_reach_the_model_and_outside_agents_can_show_more(project, tiny_vlm, tmp_path):
    image = rollbook.data_url(encoded(noise(90, 60)))
    film(tmp_path / "clip.mp4", [0, 0.5, 1, 1.5])
    common = [
        *NO_FILES,
        f"model.name={tiny_vlm()}",
        "learner.max_steps=1",
        "sampler.num_generations=4",
    ]

    def feed(client):
        client.add_task("Broken", videos=[rollbook.data_url(b"no film")], key="broken")
        client.add_task("See <image>", images=[image])
        client.add_task("Watch", videos=[rollbook.data_url(tmp_path / "clip.mp4")])
        client.add_task("Plain")

    with beside_the_run(project, feed):
        project.train(*common)
    assert "the video cannot be read" in project.value(
        "SELECT reason FROM tasks WHERE key = 'broken'"
    )
    lengths = f"SELECT prompt, min(prompt_tokens) {TRAINED} GROUP BY 1"
    tokens = dict(project.sql(lengths))
    assert min(tokens["See <image>"], tokens["Watch"]) > tokens["Plain"] + 4
    assert project.value("SELECT logprob_gap FROM steps") < 1e-4

    def play(client):
        client.add_task("See <image>", images=[image])
        for number, episode in enumerate(client.episodes()):
            with episode:
                ask, messages = episode.openai().chat.completions.create, episode.messages
                first = ask(model="m", messages=messages)
                assert first.usage.prompt_tokens == tokens["See <image>"]
                shown = [
                    {
                        "type": "image_url",
                        "image_url": {"url": rollbook.data_url(encoded(noise(60, 60, number)))},
                    }
                ]
                ask(
                    model="m",
                    messages=[
                        *messages,
                        first.choices[0].message,
                        {"role": "user", "content": shown},
                    ],
                )
                episode.finish(number)

    (project.folder / "runs").rename(project.folder / "earlier")
    with beside_the_run(project, play):
        project.train(
            *common,
            "sampler.outside_agents=true",
            "rewards=[environment]",
            "learner.groups_per_step=1",
        )
    assert project.sql("SELECT turns, trained_step FROM trajectories") == [(2, 1)] * 4
    assert project.value("SELECT count(rewrite) FROM turns") == 0
    assert project.value("SELECT logprob_gap FROM steps") < 1e-4
