"""The decode step in bfloat16: its attention, and the check that allows it."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.kernels.attention import LayerOptions
from rollbook_sampler.engines.transformers.decode_step import Memory, Rows, decode
from rollbook_sampler.engines.transformers.kv_pool import KvLayout
from rollbook_sampler.engines.transformers.shared_decoder import can_share_prompts
from tests.support.models import load, make_model

PROMPT, REPLY, WIDTH = 40, 9, 128


class OneLayer:
    """Stands for a model, and makes one call to the step's attention."""

    def __init__(self, *projections):
        self.projections = projections

    def attended_states(self, _inputs, attend, _recur):
        return attend(*self.projections, LayerOptions(WIDTH**-0.5))


def attended(query, keys, values):
    """Two rows with one prompt. Keys and values are [rows, heads, positions, width]."""
    entries = torch.stack([keys, values])
    prompts, replies = entries[:, :1, :, :PROMPT], entries[..., PROMPT:, :].clone()
    zeros = np.zeros(2, np.int64)
    rows = Rows(zeros, zeros, zeros, zeros + PROMPT, zeros + REPLY - 1)
    latest = (each[:, :, -1].transpose(0, 1)[None] for each in (query, keys, values))
    layout = KvLayout([(2, keys.shape[1], WIDTH)], [((0, 0), (0, 1))])
    memory = Memory(rows.shape(), layout, [prompts], [replies], {})
    return decode(OneLayer(*latest), memory, rows.as_inputs(rows.shape()).to(keys.device))


def projections():
    """Like Qwen2's, the keys have a bias of hundreds in a few channels."""
    torch.manual_seed(0)
    query, (keys, values) = torch.randn(2, 4, 1, WIDTH), torch.randn(2, 2, 2, PROMPT + REPLY, WIDTH)
    keys[..., :4] += 200
    query[..., :4] += 10
    for each in (keys, values):
        each[1, :, :PROMPT] = each[0, :, :PROMPT]
    return [each.bfloat16() for each in (query, keys, values)]


@pytest.mark.usefixtures("either_kernels")
def test_large_keys_do_not_spoil_the_scores():
    exact = sdpa(*(each.float() for each in projections()), enable_gqa=True)[:, :, 0]
    assert (attended(*projections())[0] - exact).norm() < 0.005 * exact.norm()


def test_off_the_cpu_no_key_is_widened_and_nothing_is_read_back():
    widened, products = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            if operator is torch.ops.aten.bmm.dtype:
                products.append(result.dtype)
            elif getattr(result, "dtype", None) == torch.float32 and WIDTH in result.shape:
                widened.append(operator)
            return result

    on_meta = [each.to("meta") for each in projections()]  # whose values cannot be read
    with Watch():
        assert attended(*on_meta).shape == (1, 2, 4, WIDTH)
    assert products == [torch.float32] * 2
    assert not widened


@pytest.mark.parametrize("leak", [0, 0.01])
def test_a_slight_leak_between_rows_is_told_from_rounding(leak, tmp_path):
    lm = CausalLM(load(make_model(tmp_path, "qwen3_moe")).bfloat16())
    lm.model.model.norm.register_forward_hook(lambda _, __, out: out + leak * out.roll(1, dims=1))
    assert can_share_prompts(lm) == (leak == 0)
    assert (lm.fast_paths["shared decoding"] is None) == (leak == 0)
