"""Rows that are put together from several replies keep each token's first experts."""

from dataclasses import replace

import numpy as np

from rollbook_core.types import Sampling
from rollbook_sampler.rollouts.external.assembly import assemble
from rollbook_storage import trajectory_format
from rollbook_storage.queues.external.sampler_side import Transcript
from tests.sampler.rollouts.test_replies import ExternalAgent
from tests.support.episodes import Scripted, call
from tests.support.templates import user


class Routed(Scripted):
    """A token's two experts tell its position, and the request that ran it."""

    async def generate(self, prompt, seeds, sampling, pictures):
        [made] = await super().generate(prompt, seeds, sampling, pictures)
        positions = np.arange(len(made.row.tokens) - 1)
        experts = np.stack([np.full_like(positions, len(self.prompts)), positions], 1)
        return [replace(made, row=replace(made.row, experts=experts[:, None].astype(np.uint16)))]


def assert_first_choices(row):
    requests, positions = row.experts[:, 0].T
    assert positions.tolist() == list(range(len(row.tokens) - 1))
    lengths = np.diff([0, *(span.stop - 1 for span in row.spans)])
    assert requests.tolist() == np.repeat([span.turn for span in row.spans], lengths).tolist()


def test_an_episode_has_them_in_each_of_its_rows(play):
    engine = Routed(call("echo", text="a"), call("page", size=7000), "Hm", "<answer>7</answer>")
    made = play(engine, new_context="discard_all_tools")
    assert [len(row.spans) for row in made.rows] == [2, 2]
    for row in made.rows:
        assert_first_choices(row)


def test_an_external_agents_replies_store_them_once(roomy_model):
    agent, messages = ExternalAgent(roomy_model), [user("Go")]
    agent.engine = Routed("One", "Two", "Three. Four", "Five")
    for stop in ("!", "!", "."):
        messages += [agent.ask(*messages, stop=stop)[0], user("More")]
    agent.ask(user("Anew"))
    stored = [
        replace(each, record=trajectory_format.decode(trajectory_format.encode(each.record)))
        for each in agent._past
    ]
    made = assemble(Transcript("finished", None, 1.0, stored), np.zeros(1), (), Sampling(9), 0)
    assert [len(row.spans) for row in made.rows] == [3, 1]
    for row in made.rows:
        assert_first_choices(row)
    kept = sum(len(each.record.rows[0].experts) for each in stored)
    assert kept == sum(len(row.experts) for row in made.rows)
