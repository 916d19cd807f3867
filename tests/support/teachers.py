"""Runs with a teacher, and a check of what they store."""

import json
from pathlib import Path

import numpy as np
import torch

from rollbook_core.types import PLAIN
from tests.support.models import reference_chosen

OPD = ("objective.loss=OPD", "sampler.max_staleness=0")
ALONE = (*OPD, "rewards=[]", "data.eval=null", "sampler.num_generations=1")


def assert_scored_by(project, model_of, seen=lambda tokens, _: tokens):
    """Each trained rollout has its teacher's log-probs, of the tokens that `seen` makes of it."""
    project.run("export", "out.jsonl")
    exported = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    lines = {each["trajectory_id"]: each for each in exported}
    stored = project.sql(
        "SELECT trajectory_id, s.teacher, s.token_logprobs FROM trajectories "
        "LEFT JOIN teacher_scores s USING (trajectory_id) WHERE trained_count > 0"
    )
    assert stored
    for key, name, logprobs in stored:
        [row] = lines[key]["rows"]
        tokens = seen(row["tokens"], lines[key])
        with torch.no_grad():
            every = reference_chosen(model_of[name], tokens, 1, PLAIN).numpy()
        places = [s["start"] + n for s in row["spans"] for n in range(len(s["logprobs"]))]
        expected = every[np.array(places) - len(row["tokens"])]
        np.testing.assert_allclose(json.loads(logprobs), expected, atol=1e-4)
