"""What a step holds, counted tensor by tensor: how it grows, and whether it was planned."""

import weakref

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.kernels import attention
from rollbook_core.models.layers import decoder_layers
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.settings import ModelSettings
from rollbook_learner.engines.activations import recompute_layers
from rollbook_learner.parallel.memory import Estimator
from rollbook_learner.settings import LearnerSettings
from tests.support.learning import make_policy, train
from tests.support.models import COMMON, load, make_config, make_model
from tests.support.records import group, trajectory
from tests.support.vision import FAMILIES, Studio


class PeakBytes(TorchDispatchMode):
    """The most that tensors made inside it have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._held, self._known = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        self._known.update(self._storages((arguments, options)))
        result = operator(*arguments, **options or {})
        for storage in self._storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self._held += size
        self.peak = max(self.peak, self._held)

    def _storages(self, values):
        tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
        return [each.untyped_storage() for each in tensors if not each.is_mkldnn]


def rows_of(length, count):
    random = np.random.default_rng(0)
    prompt = random.integers(3, 300, length // 4)
    return [(prompt, random.integers(3, 300, length - len(prompt))) for _ in range(count)]


@pytest.mark.parametrize(
    ("family", "rows"),
    [("llama", 1), ("llama", 2), ("mistral", 2), ("gemma2", 2), ("qwen3_5_text", 2)],
)
@pytest.mark.usefixtures("either_kernels")
def test_ten_times_the_row_takes_ten_times_the_memory(family, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "DEEP", 128)
    monkeypatch.setattr(attention, "DEEP_BLOCK", 64)
    monkeypatch.setattr(attention, "OWN_CODE_BLOCK", 64)
    lm, peaks = CausalLM(load(make_model(tmp_path, family, hidden_size=16))), []
    for length in (200, 2000):
        tree = PrefixTree.of([np.concatenate(row) for row in rows_of(length, rows)])
        with PeakBytes() as counter:
            lm.tree_states(tree).sum().backward()
        peaks.append(counter.peak)
    assert 8 < peaks[1] / peaks[0] < 11


DELTA_NETS = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
DELTA_NETS |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}


@pytest.mark.parametrize(
    ("family", "lora", "recomputes"),
    [
        *(("qwen3", lora, recomputes) for lora in (False, True) for recomputes in (False, True)),
        ("qwen3_5_text", False, False),
        ("qwen3_5_text", True, True),
    ],
)
@pytest.mark.usefixtures("either_kernels")
def test_a_step_holds_about_what_was_planned(family, lora, recomputes, tmp_path):
    layers = {} if family == "qwen3" else DELTA_NETS
    folder = make_model(tmp_path, family, num_hidden_layers=4, intermediate_size=192, **layers)
    options = {"gradient_checkpointing": recomputes, "micro_batch_tokens": 1040}
    members = [trajectory(*row) for row in rows_of(320, 4)]
    groups = [group([0, 1, 2, 3], members, number=number) for number in range(2)]
    policy = make_policy(folder, lora=lora, **options)
    with PeakBytes() as counter:
        train(policy, groups, **options)
    config, settings = policy.engine.model.config, LearnerSettings(**options)
    estimator = Estimator(config, policy.settings, settings, torch.float32, on_gpu=False)
    planned = estimator.estimate(1040, 0, row=320).memory
    held = counter.peak + planned["optimizer"] + planned["weights"]
    assert 0.9 < sum(planned.values()) / held < 1.25


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_vision_encoder_is_planned_with_the_patches_that_it_sees(family, tiny_vlm):
    studio = Studio(tiny_vlm(family))
    picture, kind = studio.image(64, 64), studio.tokenizer.family
    pixels = kind.pixels(picture, studio.frames(picture))["pixel_values"]
    vision, tokens = kind.config.vision_config, kind.count_tokens(picture)
    patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    assert kind.most_patches(kind.config, tokens, 1) == pixels.numel() / patch
    estimator = Estimator(kind.config, ModelSettings(name="m"), LearnerSettings(), torch.float32)
    assert estimator.estimate(tokens, 0).memory["vision encoder"] > pixels.nbytes


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "opt"])
def test_layers_inside_a_wrapper_are_found_recomputed_and_planned(family):
    opt = transformers.OPTConfig(**COMMON | {"num_hidden_layers": 4}, ffn_dim=32)
    config = opt if family == "opt" else make_config(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    layers = [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]
    assert len(layers) == 4
    assert decoder_layers(model) == layers
    recompute_layers(model)
    assert all("forward" in vars(layer) for layer in layers)

    sizes = sorted(sum(w.numel() for w in layer.parameters()) for layer in layers)
    gathered = model.num_parameters() - sum(sizes) + 2 * sizes[-1]
    settings = ModelSettings(name="m", freeze_vision_modules=True)
    estimator = Estimator(config, settings, LearnerSettings(ranks=2), torch.float32)
    # Encoders that text does not reach have no gradient.
    frozen = 0 if family == "opt" else model.num_parameters() - model.get_decoder().num_parameters()
    assert estimator.estimate(8, 0).memory["weights in use"] == 4 * (2 * gathered - frozen)
