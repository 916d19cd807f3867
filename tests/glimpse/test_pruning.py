"""The predictor and the pruned engine, against the stock model's whole pass."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from rollbook_core.errors import ConfigError, ModelError
from rollbook_core.types import Sampling, Task
from rollbook_glimpse.design import predictor_config_for
from rollbook_glimpse.layerwise import PromptForward
from rollbook_glimpse.masks import box_mask
from rollbook_glimpse.predictor import Predictor
from rollbook_glimpse.sampling.engine import GlimpseEngine, GlimpsePolicy
from rollbook_glimpse.settings import GlimpseSettings
from rollbook_sampler.engines import UnusableTaskError
from tests.support.glimpse import SMALL, lm_for, masked_logprobs, settings_for, with_glimpse
from tests.support.vision import film, load_vlm, stock_logprobs

REVERSED = {"bboxes": [[1, 1, 0, 0]]}
BOXED = Task("t", "?", columns={"bboxes": [[0.1, 0.1, 0.4, 0.4]], "image_paths": ["a"]})


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def engine_for(studio, **glimpse):
    return GlimpseEngine(
        studio.folder, settings_for(studio.folder, SMALL | glimpse), 0, studio.read
    )


def ask(engine, studio, parts, seeds=(1, 2), length=5):
    pictures = [part for part in parts if not isinstance(part, str)]
    return engine.generate(studio.prompt(*parts), seeds, Sampling(length), pictures)


def reply_of(generation):
    spans = generation.row.spans
    return generation.row.tokens[spans[0].start :], np.concatenate([s.logprobs for s in spans])


def test_keeping_everything_reproduces_the_base_model(studio):
    parts = ["Look: ", studio.image(130, 100), "What is it?"]
    made = asyncio.run(ask(engine_for(studio, reduce_threshold=0), studio, parts))
    assert made[0].row.pruning.kept.all()
    for reply, logprobs in map(reply_of, made):
        expected = stock_logprobs(load_vlm(studio.folder), studio.stock_inputs(*parts), reply)
        assert logprobs == pytest.approx(expected.numpy(), abs=1e-4)


@pytest.mark.parametrize("reduce_layer", [0, 1, 3])
def test_a_batch_decodes_as_whole_passes_with_the_pruned_tokens_hidden(studio, reduce_layer):
    first, second = studio.image(130, 100), studio.image(60, 120, 1)
    questions = [[first, "Why?"], [first, "Who, then?"], ["A", second, "B", first], ["No image"]]
    options = {"reduce_layer": reduce_layer, "reduce_threshold": 0, "max_remain_ratio": 0.3}
    engine, model = engine_for(studio, **options), load_vlm(studio.folder)

    async def together():
        boxed = ask(engine.for_task(BOXED, "train", 0), studio, questions[0])
        return await asyncio.gather(*(ask(engine, studio, parts) for parts in questions), boxed)

    groups = asyncio.run(together())
    masks = [group[0].row.pruning for group in groups]
    assert [m and m.source for m in masks] == ["predictor"] * 3 + [None, "boxes"]
    assert all(0 < mask.kept.mean() <= 0.3 for mask in masks[:3])
    for parts, group, mask in zip([*questions, questions[0]], groups, masks, strict=True):
        inputs, kept = studio.stock_inputs(*parts), mask.kept if mask else np.zeros(0, bool)
        for reply, logprobs in map(reply_of, group):
            expected = masked_logprobs(model, inputs, reply, kept, reduce_layer)
            assert logprobs == pytest.approx(expected.numpy(), abs=1e-4)
    whole = stock_logprobs(model, inputs, reply).numpy()
    assert logprobs != pytest.approx(whole, abs=1e-2)


def test_every_cache_layer_holds_the_text_and_the_kept_tokens_and_an_update_keeps_the_mask(qwen):
    parts, engine = [qwen.image(130, 100), "Why?"], engine_for(qwen, max_remain_ratio=0.2)

    async def interrupted():
        running = asyncio.ensure_future(ask(engine, qwen, parts, length=30))
        while engine.sampled_tokens < 4:
            await asyncio.sleep(0)
        [held] = engine._batch._lanes[None].decoder._prompts.view()[0]
        await engine.update(1, None)
        return held.shape, await running

    shape, made = asyncio.run(interrupted())
    kept, (reply, logprobs) = made[0].row.pruning.kept, reply_of(made[0])
    assert (shape[0], shape[3]) == (2 * 4, (qwen.prompt(*parts) >= 0).sum() + kept.sum())
    assert [span.version for span in made[0].row.spans] == [0, 1]
    expected = masked_logprobs(load_vlm(qwen.folder), qwen.stock_inputs(*parts), reply, kept)
    assert logprobs == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_clip_beside_an_image_is_left_whole(qwen, tmp_path):
    clip, image = qwen.video(film(tmp_path / "a.mp4", [0, 0.5, 1, 1.5])), qwen.image(130, 100)
    [made] = asyncio.run(ask(engine_for(qwen), qwen, [clip, image, "Why?"], [1]))
    assert [grid.digest for grid in made.row.pruning.grids] == [image.digest]
    assert len(made.row.pruning.kept) == 20


def test_a_training_group_takes_its_mask_and_its_length_as_the_options_say(qwen):
    parts = [qwen.image(130, 100), "Why?"]
    text = int((qwen.prompt(*parts) >= 0).sum())
    options = {"gen_mask_usage_ratio": 0.5, "gen_mask_max_ratio": 0.1, "reduce_threshold": 0}
    engine = engine_for(qwen, **options, max_seq_length=text + 9)

    async def outcomes():
        found = set()
        for task, split, seed in [
            *((BOXED, "train", seed) for seed in range(6)),
            (Task("bare", "?"), "train", 0),
            (BOXED, "eval", 0),
        ]:
            for made in await ask(engine.for_task(task, split, seed), qwen, parts, length=8):
                mask = made.row.pruning
                found.add((split, mask.source, mask.kept.sum(), made.row.sampled_tokens))
        whole = Task("t", "?", columns={"bboxes": [[0, 0, 1, 1]], "image_paths": ["a"]})
        with pytest.raises(UnusableTaskError, match="prompt_too_long"):
            await ask(engine.for_task(whole, "train", 0), qwen, parts)
        with pytest.raises(UnusableTaskError, match="bad_prompt: a box is reversed"):
            engine.for_task(replace(whole, columns=whole.columns | REVERSED), "train", 0)
        return found

    training = {("train", "boxes", 6, 3), ("train", "predictor", 2, 7)}
    assert asyncio.run(outcomes()) == training | {("eval", "predictor", 20, 8)}


@pytest.mark.parametrize("raw", [False, True])
def test_the_glimpse_attends_and_answers_as_in_the_stock_model(studio, raw):
    design = {"le_layers": [0, 1, 3], "le_length": 2, "selected_layers": [1, 0]}
    lm, maps = lm_for(studio, **design, use_attention_logits=raw), []
    lm.predictor.attn_fuser.register_forward_pre_hook(lambda _, given: maps.append(given[0]))
    image, answers = studio.image(130, 100), [np.array([50, 60, 70]), np.array([80])]
    questions = [[image, "Why?"], [image, "Who, then?"]]
    prompts = [lm.prompt(studio.prompt(*parts), [image]) for parts in questions]
    seen = lm.glimpse(PromptForward(lm, prompts), answers)
    tokens, model = lm.predictor.embeddings(), load_vlm(studio.folder)
    for parts, prompt, answer, ours, states in zip(
        questions, prompts, answers, maps, seen.states, strict=True
    ):
        stock = with_glimpse(model, studio.stock_inputs(*parts), tokens, [0, 1, 3], answer)
        last = len(prompt.tokens) + 1
        theirs = torch.cat(
            [stock.attentions[n][0, :, last, prompt.image_positions] for n in (1, 0)]
        ).T.log()
        # Raw scores differ from log-probs by a constant for each head.
        assert torch.allclose(ours, theirs, atol=1e-3) != raw
        assert torch.allclose(ours - ours[0], theirs - theirs[0], atol=1e-3)
        assert torch.allclose(lm.head(states), stock.logits[0, last:-1], atol=1e-3)


@pytest.mark.parametrize("size", [(140, 84), (128, 128)])
def test_each_token_is_given_the_encoder_states_of_its_own_cell(studio, size):
    lm = lm_for(studio, selected_visual_layers=[1, 0])
    for block in lm.embedder.encoder.blocks(lm.model):
        block.forward = lambda states, *_, **__: states  # so that a change stays in its cell
    plain = studio.preparer.image(Image.new("RGB", size, "grey"))
    [grid, *_] = grids = lm.embedder.family.token_grids(plain)
    box = [2.3 / grid.columns, 1.3 / grid.rows, 2.7 / grid.columns, 1.7 / grid.rows]
    spotted = Image.new("RGB", size, "grey")
    spotted.paste("red", [round(edge * size[n % 2]) for n, edge in enumerate(box)])
    views = [
        lm.embedder.image_features(lm.model, p, grids)
        for p in (plain, studio.preparer.image(spotted))
    ]
    change = (views[0].blocks[0] - views[1].blocks[0]).norm(dim=-1)
    assert (change > 0.1 * change.max()).tolist() == box_mask([box], grids).tolist()
    assert views[0].cells[change.argmax()].tolist() == [1, 2]


@pytest.mark.parametrize("everywhere", [False, True])
def test_the_fuser_sees_a_window_or_the_whole_image_and_only_relative_places(qwen, everywhere):
    lm, image = lm_for(qwen, attn_fuse_global=everywhere), qwen.image(140, 84)
    view = lm.embedder.image_features(lm.model, image, qwen.tokenizer.family.token_grids(image))
    fuser, attention = lm.predictor.attn_fuser, torch.randn(15, 4)
    logits = fuser(attention, view)
    changed = (fuser(attention.index_fill(0, torch.tensor(0), 3), view) != logits).nonzero()[:, 1]
    assert changed.tolist() == ([*range(15)] if everywhere else [0, 1, 5, 6])
    assert torch.allclose(fuser(attention, view._replace(cells=view.cells + 3)), logits, atol=1e-4)
    assert not torch.allclose(fuser(attention, view._replace(cells=view.cells.flip(1))), logits)


def test_the_default_design_is_the_published_one(qwen):
    family = type(qwen.tokenizer.family)(qwen.folder)
    family.config.vision_config.depth = 32
    for layers, reduce_layer in ((28, 18), (36, 23)):
        family.config.text_config.num_hidden_layers = layers
        found = predictor_config_for(GlimpseSettings(), family)
        assert (found.reduce_layer, found.selected_layers) == (reduce_layer, [reduce_layer])
        assert (found.le_layers, found.selected_visual_layers) == (
            [*range(layers)],
            [31, 23, 15, 7],
        )


@pytest.mark.parametrize(
    "design",
    [
        SMALL | {"deep_supervision": True, "le_norm_type": "layernorm"},
        {"attn_fuse_type": "AttnFuserV2", "attn_fuse_size": 16, "attn_fuse_hidden_act": "gelu"},
        {"attn_fuse_type": "AttnFuserDummy"},
    ],
)
def test_a_predictor_is_saved_and_loaded_apart_from_its_model(qwen, tmp_path, design):
    def lm(glimpse):
        return GlimpsePolicy(qwen.folder, settings_for(qwen.folder, glimpse), qwen.read).lm

    first, image = lm(design), qwen.image(130, 100)
    prompts = [first.prompt(qwen.prompt(image, "Why?"), [image])]
    [untrained], _ = first.keep_probs(prompts)
    first.predictor.learnable_embeddings.normal_()
    first.predictor.save(tmp_path)
    keys = set(torch.load(tmp_path / "new_modules_gp.pt"))
    assert keys == {"attn_fuser", "learnable_embeddings", "le_proj", "le_norm"}
    [loaded], _ = lm({"load_new_modules": str(tmp_path)}).keep_probs(prompts)
    assert loaded.tolist() == first.keep_probs(prompts)[0][0].tolist() != untrained.tolist()


def test_a_predictor_that_cannot_be_used_is_named(qwen, tmp_path):
    family, saved = qwen.tokenizer.family, GlimpseSettings(load_new_modules=str(tmp_path))
    with pytest.raises(ModelError, match=r"load_new_modules: there is no .*new_modules_gp.pt"):
        predictor_config_for(saved, family)
    Predictor(predictor_config_for(GlimpseSettings(**SMALL), family)).save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in (
        ({"base_model_sizes": {"layers": 28}}, "is for a model with"),
        ({"le_length": 0}, "config.json: le_length"),
        ({"reduce_layer": 9}, "config.json: reduce_layer: layer 9"),
        ({"le_length": 2}, "does not fit its config or the model, at learnable_embeddings"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises((ConfigError, ModelError), match=message):
            Predictor(predictor_config_for(saved, family)).load(tmp_path)
    whole = (tmp_path / "new_modules_gp.pt").read_bytes()
    saved_tensors = torch.load(tmp_path / "new_modules_gp.pt")
    for change, message in (
        ({"learnable_embeddings": saved_tensors["learnable_embeddings"] / 0}, "not finite"),
        ({"note": tmp_path}, "no file of tensors"),
    ):
        torch.save(saved_tensors | change, tmp_path / "new_modules_gp.pt")
        with pytest.raises(ModelError, match=message):
            Predictor(predictor_config_for(GlimpseSettings(**SMALL), family)).load(tmp_path)
    misspelt = whole.replace(b"le_norm", b"le\xffnorm")
    for content in (b"", b"some text", b"Just", whole[:999], misspelt):
        (tmp_path / "new_modules_gp.pt").write_bytes(content)
        with pytest.raises(ModelError, match="is not a predictor"):
            Predictor(predictor_config_for(saved, family)).load(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("reduce_layer", 4),
        ("le_layers", [0, 4]),
        ("selected_layers", [3]),
        ("selected_visual_layers", [2]),
    ],
)
def test_a_layer_beyond_the_model_is_named(qwen, key, value):
    with pytest.raises(ConfigError, match=rf"model.glimpse.{key}: layer \d is beyond"):
        predictor_config_for(GlimpseSettings(**{key: value}), qwen.tokenizer.family)
