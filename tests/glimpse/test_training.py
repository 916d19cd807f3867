"""The learner under pruning: its gradients against the stock model's, and its agreement."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollbook_core.data.names import IMAGES
from rollbook_core.types import Sampling, Task, Trajectory, Weights
from rollbook_glimpse.masks import box_mask
from rollbook_glimpse.sampling.engine import GlimpseEngine
from rollbook_glimpse.settings import GlimpseObjectiveSettings
from rollbook_glimpse.training.objective import loc_losses
from rollbook_glimpse.training.policy import GlimpsePolicy
from rollbook_glimpse.training.trainer import GlimpseTrainer
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.settings import LearnerSettings
from tests.support.glimpse import SMALL, masked_logprobs, settings_for, with_glimpse
from tests.support.learning import assert_same, flat_gradient
from tests.support.records import group
from tests.support.vision import load_vlm

GRPO = {"kl_coef": 0.04, "token_level_loss": False}
BOXES = [[[0.1, 0.1, 0.4, 0.4]], [[0.6, 0.5, 1, 1]], None]


class Bench:
    """A learner and an engine, and three questions about one image. The last has no box."""

    def __init__(self, studio, objective, glimpse=(), checkpoint=None, dtype="auto", **learner):
        self.studio, self.objective = studio, GlimpseObjectiveSettings(**objective)
        adapter = {"use_peft": self.objective.loss != "CrossEntropy", "torch_dtype": dtype}
        self.model = settings_for(studio.folder, SMALL | dict(glimpse), **adapter)
        learner = LearnerSettings(**{"max_grad_norm": None, "learning_rate": 3e-3} | learner)
        self.policy = GlimpsePolicy(self.model, learner, 0, read=studio.read, checkpoint=checkpoint)
        self.trainer = GlimpseTrainer(self.policy, self.objective, learner)
        self.engine = GlimpseEngine(studio.folder, self.model, 0, studio.read)
        self.image = studio.image(130, 100)
        self.questions = [[self.image, text] for text in ("Why?", "Why?", "Who, then?")]

    def sample(self, sampling=Sampling(4)):  # noqa: B008
        async def one(number):
            task = Task("t", "?", "yes", {"bboxes": BOXES[number], IMAGES: ["a"]})
            prompt = self.studio.prompt(*self.questions[number])
            engine = self.engine.for_task(task, "train", 0)
            made = await engine.generate(prompt, [1, 2, 3], sampling, [self.image])
            origin = "given" if self.objective.loss == "CrossEntropy" else "policy"
            members = [
                Trajectory((each.row,), "", "length", sampling, 0, origin, pictures=(self.image,))
                for each in made
            ]
            return replace(group([0.0, 1.0, 0.3], members, number=number), task=task)

        async def every():
            return await asyncio.gather(*map(one, range(3)))

        return [assign_advantages(each, self.objective, 0, None) for each in asyncio.run(every())]

    def train(self, groups):
        return self.trainer.train_step(groups, 0, {0: 0, 1: 0})

    def gradient(self, groups):
        self.policy.engine.optimizer.step = lambda: None
        return self.train(groups), flat_gradient(self.policy.parameters.values())

    def publish(self, folder):
        self.policy.save_weights(folder)
        asyncio.run(self.engine.update(1, Weights(self.policy.kind, folder)))


def test_grpo_has_the_gradient_of_whole_masked_passes_of_the_policy_and_the_reference(
    studio, tmp_path
):
    bench = Bench(studio, GRPO, {"gen_mask_max_ratio": 0.3})
    bench.train(bench.sample())
    bench.publish(tmp_path)
    outcome, ours = bench.gradient(groups := bench.sample())
    assert outcome.metrics["on_policy_gap"] < 1e-5
    assert outcome.metrics["predicted_masks"] == pytest.approx(1 / 3)

    model, base = load_vlm(studio.folder, tmp_path), load_vlm(studio.folder)
    weights = [v.requires_grad_() for name, v in model.named_parameters() if "lora_" in name]
    reward = kd = 0
    for parts, each in zip(bench.questions, groups, strict=True):
        for record in each.records:
            [row] = record.trajectory.rows
            given = studio.stock_inputs(*parts), row.tokens[-4:], row.pruning.kept
            logprobs = masked_logprobs(model, *given)
            gap = masked_logprobs(base, *given).detach() - logprobs
            reward -= (record.advantage * (logprobs - logprobs.detach()).exp()).mean() / 9
            kd += 0.04 * (gap.exp() - gap - 1).mean() / 9
    (reward + kd).backward()
    assert_same(ours, flat_gradient(weights), 1e-3)
    assert outcome.metrics["kd_loss"] == pytest.approx(kd.item(), rel=1e-3)
    assert outcome.metrics["reward_loss"] == pytest.approx(reward.item(), abs=1e-5)


def test_the_predictors_gradient_is_that_of_its_losses_on_the_stock_model(studio):
    objective = {"loss": "CrossEntropy", "loc_weight": 2, "le_weight": 0.5}
    design = {"deep_supervision": True, "use_attention_logits": False, "le_dropout_prob": 0}
    bench = Bench(studio, objective, design)
    groups = [replace(each, records=each.records[:1]) for each in bench.sample()]
    outcome, ours = bench.gradient(groups)

    lm, model, loc, le = bench.policy.lm, load_vlm(studio.folder), 0, 0
    lm.predictor.zero_grad()
    for parts, each, boxes in zip(bench.questions, groups, BOXES, strict=True):
        answer = each.records[0].trajectory.rows[0].tokens[-4:]
        prompt = lm.prompt(studio.prompt(*parts), [bench.image])
        last, tokens = len(prompt.tokens), lm.predictor.embeddings()
        stock = with_glimpse(model, studio.stock_inputs(*parts), tokens, range(4), answer)
        le += torch.nn.functional.cross_entropy(stock.logits[0, last:-1], torch.tensor(answer)) / 3
        if boxes:
            attention = stock.attentions[1][0, :, last, prompt.image_positions].T.log()
            view = lm.embedder.image_features(lm.model, *prompt.images[0])
            target = torch.tensor(box_mask(boxes, prompt.grids)).float()
            logits = lm.predictor.attn_fuser(attention, view)
            loc += loc_losses(logits, target, bench.objective) / 2
    (loss := 2 * loc.sum() + 0.5 * le).backward()
    assert_same(ours, flat_gradient(bench.policy.parameters.values()), 1e-3)
    assert all(name.startswith("predictor.") for name in bench.policy.parameters)
    found = [outcome.metrics[name] for name in ("loc_loss_0", "loc_loss_1", "le_loss")]
    assert [*found, outcome.loss] == pytest.approx(
        [*loc.tolist(), le.item() / 2, loss.item()], 1e-4
    )


def test_the_joint_gradient_depends_on_neither_packing_nor_checkpointing(qwen):
    joint = GRPO | {"loc_weight": 1, "le_weight": 1}
    whole = Bench(qwen, joint)
    groups = whole.sample(Sampling(4, 0.7, top_k=20, repetition_penalty=1.3))
    outcome, expected = whole.gradient(groups)
    assert outcome.metrics["on_policy_gap"] < 1e-5
    assert whole.policy.parameters["predictor.learnable_embeddings"].grad.any()
    split = Bench(qwen, joint, micro_batch_tokens=1, gradient_checkpointing=True)
    assert_same(split.gradient(groups)[1], expected, 1e-4)
    without_dropout = Bench(qwen, joint, {"le_dropout_prob": 0})
    assert without_dropout.gradient(groups)[0].metrics["le_loss"] != outcome.metrics["le_loss"]


def test_the_predictor_learns_and_resumes_and_a_probe_tells_a_stale_one(qwen, tmp_path):
    objective = {"loss": "CrossEntropy", "le_weight": 0}
    bench = Bench(qwen, objective, learning_rate=1e-2)
    groups = bench.sample()[:1]
    overlaps = [bench.train(groups).metrics["box/iou"] for _ in range(12)]
    assert overlaps[0] < 0.5 < overlaps[-1]

    question = qwen.prompt(bench.image), (bench.image,)
    probe = bench.trainer.probe(*question)
    assert np.abs(asyncio.run(bench.engine.score(*question)) - probe.logprobs).mean() > 0.01
    bench.publish(tmp_path / "version")
    assert asyncio.run(bench.engine.score(*question)) == pytest.approx(probe.logprobs, abs=1e-4)

    bench.policy.save_checkpoint(tmp_path / "saved")
    resumed = Bench(qwen, objective, checkpoint=tmp_path / "saved", learning_rate=1e-2)
    for _ in range(2):
        assert resumed.train(groups).loss == bench.train(groups).loss


def test_it_runs_in_bfloat16_and_on_replies_of_one_token(qwen):
    bench = Bench(qwen, GRPO | {"loc_weight": 1, "le_weight": 1}, dtype="bfloat16")
    for length in (1, 3):
        outcome, gradient = bench.gradient(bench.sample(Sampling(length)))
        assert outcome.metrics["on_policy_gap"] < 0.1
        assert gradient.isfinite().all()
