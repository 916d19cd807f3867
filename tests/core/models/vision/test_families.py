"""The contract of a model family, for each one that is registered, and what is one family's own."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from qwen_vl_utils import fetch_image

from rollbook_core.errors import DataError
from rollbook_core.models.causal_lm import CausalLM, load_model
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.models.vision.placeholders import from_model_ids, runs_of, to_model_ids
from tests.support.vision import (
    FAMILIES,
    Studio,
    film,
    load_vlm,
    noise,
    spelling_four,
    stock_logprobs,
)

REPLY = [70, 80, 90, 100]


def lm_of(studio, keeps=None):
    settings = ModelSettings(name=str(studio.folder))
    model = load_model(studio.folder, settings, torch.float32, torch.device("cpu"))
    return CausalLM(model, VisionEmbedder(studio.tokenizer.family, studio.read, keeps, 1))


@torch.no_grad()
def assert_as_stock(studio, *parts, inputs=None):
    prompt, inputs = studio.prompt(*parts), inputs or studio.stock_inputs(*parts)
    pictures = [part for part in parts if not isinstance(part, str)]
    assert to_model_ids(prompt, pictures).tolist() == inputs["input_ids"][0].tolist()
    ours = lm_of(studio).score(np.append(prompt, REPLY), pictures)[-len(REPLY) :]
    theirs = stock_logprobs(load_vlm(studio.folder), inputs, REPLY)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_images_give_the_stock_ids_and_log_probs(tiny_vlm, family):
    studio = Studio(tiny_vlm(family))
    wide, tall = studio.image(150, 60), studio.image(70, 130, 1)
    assert_as_stock(studio, wide, "First, then", tall, wide, "again. Why?")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_clip_has_a_feature_for_each_token_and_any_stock_log_probs(tiny_vlm, family, tmp_path):
    studio = Studio(tiny_vlm(family))
    # Wider than it is long: after longer clips, Transformers numbers text unlike Qwen and vLLM.
    clip = studio.video(film(tmp_path / "a.mp4", np.arange(20) / 10, size=(160, 64)))
    assert len(clip.times) == 4
    lm = lm_of(studio)
    assert lm.embedder._features(lm.model, clip).shape[1] == (studio.prompt(clip) < 0).sum()
    if studio.tokenizer.family.part_type(clip) == "video":  # else its processor takes none
        assert_as_stock(studio, studio.image(60, 60), "and", clip, "When?")


@pytest.mark.parametrize("keeps", ["states", "features"])
@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "gemma3"])
def test_a_frame_that_recurs_is_encoded_once(tiny_vlm, family, keeps, tmp_path, monkeypatch):
    studio = Studio(tiny_vlm(family))
    video = film(tmp_path / "a.mp4", [0, 1, 1.5, 2, 2.5, 3])  # still for its first second
    first, overlapping = studio.video(video, 0, 2), studio.video(video, 1, 3)
    prompts = [(np.append(studio.prompt(clip), REPLY), [clip]) for clip in (first, overlapping)]
    lm = lm_of(studio)
    expected = [lm.score(*prompt) for prompt in prompts]
    adapter, sizes = studio.tokenizer.family, []

    def encode(model, pixels, encode=adapter.encode):
        sizes.append(len(pixels["pixel_values"]))
        return encode(model, pixels)

    monkeypatch.setattr(adapter, "encode", encode)
    for gib, encoded in ((1, [3, 2]), (0, [3, 4, 3, 4])):
        sizes.clear()
        cached = CausalLM(lm.model, VisionEmbedder(adapter, studio.read, keeps, gib))
        for prompt, logprobs in zip(prompts * 2, expected * 2, strict=True):
            np.testing.assert_allclose(cached.score(*prompt), logprobs, atol=1e-5)
        assert sizes == encoded


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_keeps_to_max_pixels_and_its_grids_cover_its_tokens(tiny_vlm, family):
    adapter = Studio(tiny_vlm(family)).tokenizer.family
    limit = 3 * adapter.least_pixels
    picture = Studio(tiny_vlm(family), max_pixels=limit).image(640, 300)
    assert picture.size[0] * picture.size[1] <= limit or not adapter.takes_max_pixels
    assert sum(map(len, adapter.token_grids(picture))) == adapter.count_tokens(picture)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_is_of_the_tower_the_decoder_or_the_head(tiny_vlm, family):
    lm = lm_of(Studio(tiny_vlm(family)))
    adapter, weights = lm.embedder.family, dict(lm.model.named_parameters())
    tower = {name for name in weights if re.match(adapter.tower, name)}
    assert set() < {name for name in weights if re.match(adapter.mergers, name)} < tower
    text = {*adapter.decoder(lm.model).parameters(), lm.model.get_output_embeddings().weight}
    assert {weights[name] for name in weights.keys() - tower} == text


@pytest.mark.parametrize("size", [(150, 60), (31, 500), (10, 10), (640, 480)])
@pytest.mark.parametrize("family", FAMILIES)
def test_stored_pixels_are_those_of_the_stock_pipeline(tiny_vlm, family, size):
    folder, image = tiny_vlm(family), noise(*size)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    # Qwen's pipeline resizes in a library of its own, before the processor.
    limits = {"min_pixels": 5000, "max_pixels": 20000} if family.startswith("qwen") else {}
    studio = Studio(folder, **limits)
    picture = studio.preparer.image(image)
    if limits:
        image = fetch_image({"image": image, **limits}, processor.patch_size)
        assert 5000 <= picture.size[0] * picture.size[1] <= 20000
    theirs = processor(images=[image], do_resize=not limits, return_tensors="pt")["pixel_values"]
    ours = studio.tokenizer.family.pixels(picture, studio.frames(picture))["pixel_values"]
    assert picture.original_size == size
    assert torch.equal(ours, theirs.reshape(ours.shape))


def test_smolvlm2_is_told_of_a_clip_in_its_processors_words(tiny_vlm, tmp_path):
    studio = Studio(tiny_vlm("smolvlm"))
    clip = studio.video(film(tmp_path / "a.mp4", np.arange(20) / 10))
    timing = {"total_num_frames": 4, "fps": 2, "frames_indices": [*range(4)], "duration": 2}
    with spelling_four():
        inputs = transformers.AutoProcessor.from_pretrained(studio.folder)(
            text=["user:See<video>When?<|im_end|>\nassistant:"],
            videos=[studio.frames(clip)],
            video_metadata=[timing],
            do_sample_frames=False,
            do_resize=False,
            return_tensors="pt",
        )
    assert_as_stock(studio, "See", clip, "When?", inputs=inputs)


def test_smolvlm2s_template_puts_a_space_before_a_clip_but_not_an_image(tiny_vlm, tmp_path):
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

    studio = Studio(tiny_vlm("smolvlm"))
    studio.tokenizer.template.inner.chat_template = DEFAULT_CHAT_TEMPLATE
    clip = studio.video(film(tmp_path / "a.mp4", np.arange(20) / 10))
    for picture, start in ((clip, "User: You are"), (studio.image(60, 60), "User:<fake")):
        ids = studio.prompt(picture, "When?")
        text = studio.tokenizer.decode(ids[ids >= 0], keep_special=True)
        assert text.startswith(f"<|im_start|>{start}")


def test_max_pixels_lowers_the_number_of_tiles(tiny_vlm):
    folder = tiny_vlm("idefics3")
    sizes = [Studio(folder, max_pixels=most).image(90, 40).size for most in (4096, 8192, 10**6)]
    assert sizes == [(64, 64), (128, 64), (128, 64)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tree_tells_pictures_apart_and_encodes_each_once(tiny_vlm, family):
    studio = Studio(tiny_vlm(family))
    pictures = [studio.image(60, 60, seed) for seed in range(2)]
    rows = [np.append(studio.prompt("See", p, "it"), last) for p in pictures for last in (70, 80)]
    lm, reads = lm_of(studio), []
    alone = [lm.tree_states(PrefixTree.of([row], pictures)) for row in rows]
    lm.embedder._read = lambda digest: reads.append(digest) or studio.read(digest)
    tree = PrefixTree.of(rows, pictures)
    together = lm.tree_states(tree)
    assert lm.takes_callback
    assert len(reads) == 2
    assert len(tree) < 2 * len(rows[0])
    assert not torch.allclose(alone[0][-1], alone[2][-1], atol=1e-3)
    tolerance = 1e-4 if family == "minicpmv4_6" else 1e-5
    for path, expected in zip(tree.paths, alone, strict=True):
        torch.testing.assert_close(together[path], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_placeholder_in_a_prompt_is_text(tiny_vlm, family):
    studio = Studio(tiny_vlm(family))
    picture, words = studio.image(60, 60), "".join(studio.tokenizer.family.placeholder_tokens)
    prompt = studio.prompt(words, picture, words)
    assert picture.token_id not in prompt
    assert (prompt == picture.placeholder_id).sum() == studio.tokenizer.family.count_tokens(picture)
    assert studio.tokenizer.decode(prompt[prompt >= 0]).count(words) == 2


def test_placeholder_ids_survive_the_stored_form(tiny_vlm):
    studio = Studio(tiny_vlm("idefics3"))
    pictures = [studio.image(90, 40), studio.image(60, 60, 1)]
    # The last is a placeholder that the model has sampled.
    tokens = np.append(studio.prompt(*pictures, pictures[0]), pictures[0].token_id)
    plain = to_model_ids(tokens, pictures).astype(np.int32)
    assert plain.min() >= 0
    assert from_model_ids(plain, runs_of(tokens, pictures), pictures).tolist() == tokens.tolist()


def test_the_processors_template_wins_and_must_show_images(tiny_vlm, tmp_path):
    studio = Studio(tiny_vlm())
    folder = shutil.copytree(studio.folder, tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "no images"}))
    studio.tokenizer = Tokenizer(folder)
    with pytest.raises(DataError, match="leaves out an image"):
        studio.prompt(studio.image(60, 60))
