"""Training on pictures: gradients, what is frozen, and how often the encoder runs."""

import re

import numpy as np
import pytest
import torch

from rollbook_core.errors import ModelError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Row, Sampling, Span, Trajectory
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from tests.support.learning import assert_same, flat_gradient, gradient, train
from tests.support.records import group
from tests.support.vision import FAMILIES, Studio, load_vlm, stock_logprobs

REPLIES = [[70, 80, 90], [70, 81], [99]]
IMITATE = {"loss": "CrossEntropy"}


def policy_of(studio, checkpoint=None, **model):
    settings = ModelSettings(name=str(studio.folder), **model)
    return Policy(settings, LearnerSettings(), 0, checkpoint=checkpoint, read=studio.read)


def batch_of(studio):
    """Return messages with two images, another image of the same size, and none; and groups."""
    first, second = studio.image(60, 90), studio.image(60, 90, 1)
    messages = [(first, "and", studio.image(120, 60, 2), "?"), (second, "?"), ("Only text",)]
    groups = []
    for number, parts in enumerate(messages):
        prompt, shown = studio.prompt(*parts), tuple(p for p in parts if not isinstance(p, str))
        rows = [
            Row(np.append(prompt, r), (Span(len(prompt), 0, np.full(len(r), -5, np.float32)),))
            for r in REPLIES
        ]
        members = [Trajectory((row,), "", "stop", Sampling(8), 0, pictures=shown) for row in rows]
        groups.append(group([1.0, 0.0, 0.5], members, number=number))
    return messages, groups


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_has_the_gradient_of_the_stock_model(tiny_vlm, family):
    studio = Studio(tiny_vlm(family))
    messages, groups = batch_of(studio)
    stock = load_vlm(studio.folder)
    every = [stock_logprobs(stock, studio.stock_inputs(*m), r) for m in messages for r in REPLIES]
    (-torch.cat(every).mean()).backward()
    for budget in (1, 100, 4096):
        _, ours = gradient(policy_of(studio), groups, IMITATE, micro_batch_tokens=budget)
        assert_same(ours, flat_gradient(stock.parameters()))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("option", "trained", "encodings"),
    [
        ({}, {"encoder", "merger", "decoder"}, 6),
        ({"fix_vit": True}, {"merger", "decoder"}, 3),
        ({"freeze_vision_modules": True}, {"decoder"}, 3),
    ],
)
def test_frozen_parts_stay_and_their_features_are_reused(
    tiny_vlm, family, lora, option, trained, encodings
):
    studio = Studio(tiny_vlm(family))
    _, groups = batch_of(studio)
    reads, read = [], studio.read
    studio.read = lambda digest: reads.append(digest) or read(digest)
    if lora and family == "gemma3":  # whose merger has no linear layer to adapt
        trained = trained - {"merger"}
        if "fix_vit" in option:
            with pytest.raises(ModelError, match="names no layer of it"):
                policy_of(studio, use_peft=lora, **option)
            return
    policy = policy_of(studio, use_peft=lora, **option)
    before = {name: value.clone() for name, value in policy.lm.model.named_parameters()}
    for _ in range(2):
        train(policy, groups, IMITATE, learning_rate=1e-2)

    def part(name):
        if re.match(r"model\.(visual\.\w*merger|merger|connector|multi_modal_projector)", name):
            return "merger"
        return "encoder" if re.search("visual|vision_", name) else "decoder"

    after = policy.lm.model.named_parameters()
    assert {part(name) for name, value in after if not value.equal(before[name])} == trained
    assert len(reads) == encodings  # three images, and two steps
    fresh = policy_of(studio, use_peft=lora, feature_cache_gib=0, **option)
    fresh.lm.model.load_state_dict(policy.lm.model.state_dict())
    assert_same(gradient(policy, groups, IMITATE)[1], gradient(fresh, groups, IMITATE)[1])


@pytest.mark.parametrize("kind", ["use_rslora", "use_dora"])
def test_an_adapter_resumes_and_loads_in_peft(tiny_vlm, tmp_path, kind):
    studio, options = Studio(tiny_vlm()), {"use_peft": True, "fix_vit": True, kind: True}
    messages, groups = batch_of(studio)
    policy = policy_of(studio, **options)
    train(policy, groups, IMITATE, learning_rate=1e-2)
    policy.save_checkpoint(tmp_path)
    stock = load_vlm(studio.folder, tmp_path / "weights")
    assert getattr(stock.peft_config["default"], kind)
    expected = stock_logprobs(stock, studio.stock_inputs(*messages[0]), REPLIES[0]).detach()
    made = groups[0].records[0].trajectory
    for each in (policy, policy_of(studio, tmp_path, **options)):
        ours = each.lm.score(made.rows[0].tokens, made.pictures)[-3:]
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_length_limit_leaves_a_row_out_whole(tiny_vlm):
    studio = Studio(tiny_vlm())
    _, groups = batch_of(studio)
    tokens = groups[0].records[0].trajectory.rows[0].tokens
    inside_the_last_image = int(np.flatnonzero(tokens < 0)[-2])
    limit = max(inside_the_last_image, len(groups[1].records[0].trajectory.rows[0].tokens))
    outcome, ours = gradient(policy_of(studio), groups, IMITATE, max_tokens=limit)
    assert outcome.metrics["too_long_turns"] == len(REPLIES)
    assert_same(ours, gradient(policy_of(studio), groups[1:], IMITATE)[1])
