"""A vision encoder attends to all windows of a size at once."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.models.vision.families import family_of
from tests.support.vision import load_vlm


class CountAttention(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, _types, arguments=(), options=None):
        self.calls += function is torch.nn.functional.scaled_dot_product_attention
        return function(*arguments, **options or {})


# Of two layers. An image with ragged edges has windows of three sizes, and a clip equal frames.
@pytest.mark.parametrize(
    ("family", "grid", "calls"),
    [("qwen2_5_vl", [1, 18, 22], [31, 4]), ("qwen3_vl", [5, 4, 6], [10, 2])],
)
def test_few_calls_give_the_stock_features_and_gradients(tiny_vlm, family, grid, calls):
    folder, found, counts = tiny_vlm(family), [], []
    for is_ours in (False, True):
        model = load_vlm(folder)
        for _ in range(2 * is_ours):  # wrapping a model again must do no harm
            CausalLM(model, VisionEmbedder(family_of(folder), None, None, 0))
        visual = model.model.visual
        torch.manual_seed(0)
        patches = torch.randn(grid[0] * grid[1] * grid[2], 6 * visual.patch_size**2)
        with CountAttention() as counter:
            features = visual(patches, grid_thw=torch.tensor([grid])).pooler_output
        features.square().mean().backward()
        found.append([features, *(each.grad for each in visual.blocks.parameters())])
        counts.append(counter.calls)
    assert counts == calls
    torch.testing.assert_close(found[1], found[0], atol=2e-5, rtol=1e-4)
