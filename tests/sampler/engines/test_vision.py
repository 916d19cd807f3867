"""Both engines on pictures, against the stock models and against the learner."""

import asyncio
from dataclasses import asdict
from unittest.mock import patch

import numpy as np
import pytest
import torch

from rollbook_core.errors import ConfigError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.models.vision.placeholders import runs_of
from rollbook_core.types import Row, Sampling, Span, Task, Weights
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_sampler.engines import Generation, UnusableTaskError
from rollbook_sampler.rollouts.agent import loop
from rollbook_sampler.rollouts.agent.agent import open_agent
from rollbook_sampler.rollouts.agent.rollouts import AgentRollouts
from rollbook_sampler.rollouts.prompting import Prompting
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage import trajectory_format
from rollbook_storage.queues.sampling import Assignment
from tests.support.engines import Driver, more_tokens, reply_of, versions_of
from tests.support.vision import Studio, film, load_vlm, stock_logprobs
from tests.support.weights import save_as_model

TOLERANCE = 1e-4
ADAPTER = {"use_peft": True, "freeze_vision_modules": True}
# vLLM is slow to start, so each family stands for one of its three ways to load a version.
CASES = [
    ("qwen2_5_vl", {"slide_window": True, "sliding_window_length": 32}),
    ("qwen3_vl", ADAPTER | {"use_rslora": True}),
    ("idefics3", {"use_peft": True, "use_dora": True}),
]
CAMERA = """
from PIL import Image

def look():
    "Take a photograph."
    return Image.radial_gradient("L").resize((130, 70))

def read():
    "Read a sign."
    return "<|vision_start|><|image_pad|><|vision_end|><image>"
"""


class Rig:
    def __init__(self, folder, engine, options, scratch):
        self.studio, self.scratch, self.versions = Studio(folder), scratch, 0
        self.settings = ModelSettings(name=str(folder), **options)
        self.learner = Policy(self.settings, LearnerSettings(), 0, read=self.studio.read)
        sampler = SamplerSettings(engine=engine, max_prompt_tokens=1200, max_new_tokens=300)
        # vLLM goes on sampling in its own process while a test prepares an update.
        self.long_reply = Sampling(40 if engine == "transformers" else 300)
        self.driver = Driver(folder, self.settings, sampler, self.studio.read)

    def generate(self, parts, seeds=(1, 2), sampling=Sampling(8)):  # noqa: B008
        pictures = [part for part in parts if not isinstance(part, str)]
        made = self.driver.engine.generate(self.studio.prompt(*parts), seeds, sampling, pictures)
        return self.driver.submit(made), pictures

    def change_weights(self):
        """Move every trained weight, and return the new version's files."""
        self.versions += 1
        with torch.no_grad():
            for value in self.learner.parameters.values():
                value += 0.03 * torch.randn_like(value)
        self.learner.save_weights(folder := self.scratch / str(self.versions))
        return Weights(self.learner.kind, folder)

    def assert_agrees(self, row, pictures, spans=None):
        expected = self.learner.lm.score(row.tokens, pictures)
        for span in spans or row.spans:
            wanted = expected[span.start - 1 : span.stop - 1]
            np.testing.assert_allclose(span.logprobs, wanted, atol=TOLERANCE)


@pytest.fixture(
    scope="module",
    params=[
        *(("transformers", *case) for case in CASES),
        ("transformers", "qwen2_5_vl", {}),
        ("transformers", "qwen3_vl", {"fix_vit": True}),
        *(pytest.param(("vllm", *case), marks=pytest.mark.vllm) for case in CASES),
    ],
    ids=lambda case: "-".join([*case[:2], *case[2]]),
)
def rig(request, tiny_vlm, tmp_path_factory):
    engine, family, options = request.param
    made = Rig(tiny_vlm(family), engine, options, tmp_path_factory.mktemp("versions"))
    yield made
    made.driver.close()


def test_images_and_clips_sampled_together_agree_with_the_learner(rig, tmp_path):
    studio = rig.studio
    same, size, wide = studio.image(60, 90), studio.image(60, 90, 1), studio.image(150, 60, 2)
    # Longer than it is wide, and not a whole number of seconds a pair.
    clip = studio.video(film(tmp_path / "a.mp4", np.arange(24) * 0.3), video_fps=1)
    messages = [
        (same, "?"),
        (size, "?"),
        ("No image",),
        (same, "or", wide, same),
        (wide, clip, "?"),
    ]
    for future, pictures in [rig.generate(parts) for parts in messages]:
        for made in future.result():
            rig.assert_agrees(made.row, pictures)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "minicpmv4_6"])
def test_a_reply_to_pictures_has_the_stock_models_log_probs(tiny_vlm, family, tmp_path):
    rig = Rig(tiny_vlm(family), "transformers", {}, tmp_path)
    parts = (rig.studio.image(60, 90), "or", rig.studio.image(150, 60, 2), "?")
    future, pictures = rig.generate(parts)
    replies = future.result()
    rig.driver.close()
    stock, inputs = load_vlm(rig.studio.folder), rig.studio.stock_inputs(*parts)
    for made in replies:
        rig.assert_agrees(made.row, pictures)
        expected = stock_logprobs(stock, inputs, reply_of(made)).detach()
        np.testing.assert_allclose(made.row.spans[0].logprobs, expected, atol=TOLERANCE)


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["gemma3", "minicpmv4_6"])
def test_pictures_that_this_vllm_would_get_wrong_are_refused(tiny_vlm, family):
    from rollbook_sampler.engines.vllm.requests import PromptBuilder

    studio = Studio(tiny_vlm(family))
    picture, prompts = studio.image(60, 60), PromptBuilder(studio.folder, studio.read)
    assert prompts.build(studio.prompt("Only text"), ())
    with pytest.raises(ConfigError, match=r"Set sampler\.engine to transformers"):
        prompts.build(studio.prompt(picture), [picture])


def test_the_same_image_after_an_update_is_as_on_a_fresh_engine(rig):
    parts = ("What is", rig.studio.image(90, 60, 3), "showing, and what else can you say of it?")
    [before] = rig.generate(parts, [1])[0].result()
    weights = rig.change_weights()
    rig.driver.update(rig.versions, weights)
    future, pictures = rig.generate(parts, [1])
    [after] = future.result()
    rig.assert_agrees(after.row, pictures)
    assert not np.allclose(after.row.spans[0].logprobs, before.row.spans[0].logprobs, atol=1e-2)
    scored = rig.driver.run(rig.driver.engine.score(after.row.tokens, pictures))
    expected = rig.learner.lm.score(after.row.tokens, pictures)
    np.testing.assert_allclose(scored, expected, atol=TOLERANCE)
    if weights.kind == "full":
        stock = load_vlm(save_as_model(rig.learner, weights.folder))
    else:
        stock = load_vlm(rig.studio.folder, weights.folder)
    assert bool(getattr(stock.config.text_config, "sliding_window", 0)) == rig.settings.slide_window
    fresh = stock_logprobs(stock, rig.studio.stock_inputs(*parts), reply_of(after)).detach()
    np.testing.assert_allclose(after.row.spans[0].logprobs, fresh, atol=TOLERANCE)


def test_weights_change_under_a_rollout_with_an_image(rig):
    weights = rig.change_weights()
    future, pictures = rig.generate((rig.studio.image(90, 60, 4), "?"), [1, 2], rig.long_reply)
    rig.driver.run(more_tokens(rig.driver.engine, 6))
    rig.driver.update(rig.versions, weights)
    for made in future.result():
        assert versions_of(made) == [rig.versions - 1, rig.versions]
        rig.assert_agrees(made.row, pictures, made.row.spans[1:])


@patch.object(loop, "ATTEMPTS", 1)
def play(rig, tmp_path, replies, **settings):
    """Play an episode in which the engine samples a few tokens after each of these openings."""
    (tmp_path / "camera.py").write_text(CAMERA)
    tools = [f"{tmp_path}/camera.py:{name}" for name in ("look", "read")]
    settings = {"tools": tools, "tool_call_parser": "pythonic", "max_turns": 3} | settings
    sampler, studio, waiting = SamplerSettings(**settings), rig.studio, list(replies)

    class Steered:
        """A random model makes no calls, so its replies are written and only then scored."""

        async def generate(self, prompt, seeds, sampling, pictures):
            engine = rig.driver.engine
            [made] = await engine.generate(prompt, seeds, Sampling(4), pictures)
            await asyncio.to_thread(rig.assert_agrees, made.row, pictures)
            tokens = np.concatenate([prompt, waiting.pop(0), studio.tokenizer.eos_token_ids[-1:]])
            logprobs = (await engine.score(tokens, pictures))[len(prompt) - 1 :]
            span = Span(len(prompt), rig.versions, logprobs)
            return [Generation(Row(tokens, (span,)), "stop")]

    async def scenario():
        task = Task(
            "1", "Compare <image> with the view", None, {SHOWN: [asdict(studio.image(60, 90))]}
        )
        async with open_agent(sampler, studio.tokenizer, studio.preparer) as agent:
            rollouts = AgentRollouts(Prompting(studio.tokenizer, sampler), agent)
            return await rollouts.sample(Assignment(None, "train", task, 0, 0, range(1)), Steered())

    return rig.driver.run(scenario())[0]


def test_three_turns_with_a_prompt_image_a_tool_image_and_stray_placeholders(rig, tmp_path):
    tokenizer = rig.studio.tokenizer
    placeholder = tokenizer.family.token_id(video=False)
    stray = np.concatenate([[placeholder], tokenizer.encode_text("\n[read(), look()]")])
    replies = [
        stray,
        tokenizer.encode_text("[look()]"),
        tokenizer.encode_text("<answer>a</answer>"),
    ]
    made = play(rig, tmp_path, replies)
    assert made.ending == "answered", made.episode.error
    stored = trajectory_format.decode(trajectory_format.encode(made))
    [row], pictures = stored.rows, stored.pictures
    assert row.tokens.tolist() == made.rows[0].tokens.tolist()
    assert [picture.original_size for picture in pictures] == [(60, 90), (130, 70)]
    counts = [tokenizer.family.count_tokens(picture) for picture in pictures]
    assert [(row.tokens == p.placeholder_id).sum() for p in pictures] == [counts[0], 2 * counts[1]]
    assert (row.tokens == placeholder).sum() == 1  # the sampled one: the sign's is text
    assert stored.episode.turns[1].calls[0].result == "[image: image/png]"
    assert len(row.turns) == 3
    rig.assert_agrees(row, pictures)


def test_a_context_limit_never_cuts_an_image(tiny_vlm, tmp_path):
    rig = Rig(tiny_vlm(), "transformers", {}, tmp_path)
    look = [rig.studio.tokenizer.encode_text("[look()]")] * 3
    whole = play(rig, tmp_path, look)
    runs = runs_of(whole.rows[0].tokens, whole.pictures)
    made = play(rig, tmp_path, look, max_prompt_tokens=runs[1].start + 2, context_margin=0)
    assert made.ending == "length_limit_error"
    assert runs_of(made.rows[0].tokens, made.pictures) == runs[:1]
    with pytest.raises(UnusableTaskError, match="prompt_too_long"):
        play(rig, tmp_path, look, max_prompt_tokens=runs[0].start + 2, context_margin=0)
    rig.driver.close()
