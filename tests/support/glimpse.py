"""Small predictors, and pruning done the slow way: masks on the stock model's whole pass."""

from contextlib import ExitStack

import numpy as np
import torch

from rollbook_core.models.causal_lm import load_model
from rollbook_glimpse.pruned_model import PrunedCausalLM
from rollbook_glimpse.settings import GlimpseModelSettings
from tests.support.vision import stock_logprobs

SMALL = {"attn_fuse_size": 16, "visual_cond_size": 16, "attn_fuse_num_heads": 2, "reduce_layer": 1}


def settings_for(folder, glimpse=SMALL, **model):
    return GlimpseModelSettings(
        name=str(folder), freeze_vision_modules=True, glimpse=glimpse, **model
    )


def lm_for(studio, **glimpse):
    settings = settings_for(studio.folder, SMALL | glimpse)
    model = load_model(studio.folder, settings, torch.float32, torch.device("cpu"))
    return PrunedCausalLM.from_model(
        model.requires_grad_(False), studio.folder, settings, studio.read
    )


def decoder_layers(model):
    return [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]


def masked_logprobs(model, inputs, reply, kept, reduce_layer=1):
    """Prompt tokens see the pruned ones up to `reduce_layer`, and a reply never does."""
    prompt = inputs["input_ids"][0]
    size, gone = len(prompt) + len(reply), (prompt == model.config.image_token_id).nonzero()[:, 0]
    gone = gone[torch.tensor(~np.asarray(kept))]
    with ExitStack() as hooks:
        for number, layer in enumerate(decoder_layers(model)):
            mask = torch.full((size, size), -1e9).triu(1)
            mask[len(prompt) if number <= reduce_layer else 0 :, gone] = -1e9

            def replace(_module, arguments, options, mask=mask):
                return arguments, options | {"attention_mask": mask[None, None]}

            hooks.enter_context(layer.register_forward_pre_hook(replace, with_kwargs=True))
        return stock_logprobs(model, inputs, reply)


def with_glimpse(model, inputs, tokens, le_layers, answer=()):
    """Run the stock model on a prompt, [le_layers, length, width] tokens and an answer."""
    start, length = inputs["input_ids"].shape[1], tokens.shape[1]
    tail = torch.tensor([[0] * length + list(answer)], dtype=torch.long)
    inputs = {key: value for key, value in inputs.items() if key != "attention_mask"}
    for key, more in (("input_ids", tail), ("mm_token_type_ids", tail * 0)):
        if key in inputs:
            inputs[key] = torch.cat([inputs[key], more], 1)
    with ExitStack() as hooks:
        for number, added in zip(le_layers, tokens, strict=True):

            def add(_module, arguments, number=number, added=added):
                states = arguments[0].clone()
                before = states[0, start : start + length] if number else 0
                states[0, start : start + length] = before + added
                return states, *arguments[1:]

            hooks.enter_context(decoder_layers(model)[number].register_forward_pre_hook(add))
        model.set_attn_implementation("eager")
        return model(**inputs, use_cache=False, output_attentions=True)
