"""A run with one of everything that a reader can meet, played by hand, and a server over it."""

import io
import os
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace

import numpy as np
import pytest
import uvicorn
from PIL import Image

from rollbook.cli.listening import listen
from rollbook.preflight.start_model import vocabulary_fingerprint
from rollbook_core.types import Episode, MediaItem, Row, Score, Span, Task, ToolCall, Turn, Verdict
from rollbook_storage.db import schema
from rollbook_storage.queues.evals import request_eval
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder, add_dataset, task_row
from tests.support import servers
from tests.support.records import SimulatedRun, trajectory

NAME = "show + tell"
SCRIPT = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 2'>"
STEPS = 8


def needed(program):
    try:
        return servers.find_binary(program)
    except servers.MissingServerError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


@contextmanager
def serving(app):
    """Yield the address of a real server on loopback."""
    with listen("127.0.0.1", 0) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Showcase(SimulatedRun):
    """Group 1 has the markup, the picture and the episode. Step 3 replaces flat groups."""

    def __init__(self, stack: ExitStack, store, model):
        from tokenizers import Tokenizer

        super().__init__(stack, store, StalenessBudget(2, 0, 100, max_replaced=2), name=NAME)
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        config = {
            "run": {"dir": str(store.run_dir)},
            "model": {"name": "tiny"},
            "store": {"blob_url": store.settings.blob_url and "minio://key:***@host/bucket"},
            "learner": {"max_steps": 100},
        }
        source = {"model.source": str(model), "model.revision": None}
        self.lifecycle.record_config(config, source | {"vocabulary": vocabulary_fingerprint(model)})
        self._add_odd_task()
        held_out = [Task(f"e{i}", f"held out {i}") for i in range(3)]
        self._held_out = add_dataset(self.run, "eval", "e.jsonl", "e", held_out, self.order)
        request_eval(self.run, self._held_out, 0)
        for step in range(1, STEPS + 1):
            if step == 3:
                self.advance("flat_group")
                self.learner.next_batch()
            self.advance()
            self.commit(checkpoint=True, eval_dataset_id=self._held_out if step == 4 else None)

    def advance(self, left_out=None):
        self.sampler.submit({a.lease: [self._rollout(a, s) for s in a.slots] for a in self.claim()})
        claimed = self.rewarder.claim(1000).items()
        self.rewarder.submit(
            {lease: {r.id: _verdict(r.id) for r in g.records} for lease, g in claimed}
        )
        judged = [
            replace(
                g,
                records=[
                    replace(r, advantage=0.5, left_out=r.left_out or left_out) for r in g.records
                ],
            )
            for g in self.learner.scored_groups()
        ]
        self.learner.store_advantages(judged)

    def ids(self, text):
        return self._tokenizer.encode(text).ids

    def _add_odd_task(self):
        self.png = io.BytesIO()
        Image.radial_gradient("L").resize((64, 48)).save(self.png, "PNG")
        self.picture = MediaItem(self.run.media.put(self.png.getvalue()), (64, 48), (640, 480), 0)
        columns = {"shown_media": [asdict(self.picture)], SCRIPT: [float("nan"), "\ud83d\0"]}
        prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": SCRIPT}]
        row = task_row(Task(SCRIPT, prompt, SCRIPT, columns), 0, TaskOrder(None))
        with self.run.write() as db:
            db.execute(schema.tasks.update().filter_by(run_id=self.run.id, key="0").values(row))

    def _rollout(self, assignment, slot):
        if assignment.task.key == SCRIPT:
            return self._episode() if slot else self._reply(SCRIPT)
        number = assignment.position + slot
        text = f"Hello {'wörld' if number % 3 else '100% of_it'} {number}"
        return replace(self._reply(text), ending="length" if number % 4 == 0 else "stop")

    def _reply(self, text):
        reply = self.ids(text)
        logprobs = -np.arange(len(reply)) / 8
        version = self.version.number
        return trajectory(
            self.ids("Say:"), reply, version=version, logprobs=logprobs, completion=text
        )

    def _episode(self):
        prompt = [*self.ids("Look:"), *[self.picture.placeholder_id] * 4]
        call, result, reply = self.ids("zoom(€)"), self.ids(" result "), self.ids("hello 🙂")
        spans = (
            Span(len(prompt), 0, np.full(len(call), -0.5, np.float32), "toolfailed"),
            Span(len(prompt + call + result), 0, np.full(len(reply), -np.inf, np.float32), turn=2),
        )
        failed = ToolCall("1", SCRIPT, f'{{"x": "{SCRIPT}"}}', SCRIPT, "toolfailed", 0.25)
        turns = (Turn("zoom(€)", "toolfailed", (failed,), SCRIPT), Turn("hello 🙂"))
        row = Row(np.array(prompt + call + result + reply), spans)
        episode = Episode(turns, final_answer=SCRIPT)
        parts = {"rows": (row,), "episode": episode, "pictures": (self.picture,)}
        return trajectory(completion="hello 🙂", ending="answered", **parts)


def _verdict(number):
    if number % 7 == 4:
        return Verdict(None, (Score("rule", "1", 1.0), Score("judge", "1", None, SCRIPT)))
    rule, judge = float(number % 2), number % 5 / 4
    return Verdict(rule * judge, (Score("rule", "1", rule), Score("judge", "1", judge)))
