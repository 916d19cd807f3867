"""Corrections to vLLM's CPU backend, which otherwise gives wrong log-probs or crashes."""

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod


def correct_cpu_backend() -> None:
    # oneDNN multiplies by a packed copy of each weight. A reload misses a tied `lm_head`'s copy.
    _custom_ops._supports_onednn = False
    # With AMX small layers keep only such a copy, which can be neither patched nor checked.
    utils.check_cpu_sgl_kernel = lambda *_: False
    # vLLM compiles parts of its sampler even in eager mode, which is slow and needs a compiler.
    torch.compiler.set_stance("force_eager")
    _spare_rows_without_adapter()
    _skip_an_unadapted_head()
    _pack_experts_on_reload()


def _spare_rows_without_adapter() -> None:
    """In vLLM 0.32, a row with no adapter has slot -1, and on a CPU so gets the last slot's."""
    shrink = lora_ops.bgmv_shrink

    def masked(inputs: Tensor, weights: Tensor, out: Tensor, slots: Tensor, *rest: float) -> None:
        shrink(inputs, weights, out, slots, *rest)
        out.masked_fill_(slots[:, None] < 0, 0)

    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = masked


def _skip_an_unadapted_head() -> None:
    """Its adapter has a slot for each request, and crashes on a scored prompt's many logits."""
    add = punica_cpu.PunicaWrapperCPU.add_lora_logits

    def unless_zero(
        wrapper: object, y: Tensor, x: Tensor, a: Tensor, *rest: object, **more: object
    ) -> None:
        if a.any():
            add(wrapper, y, x, a, *rest, **more)

    punica_cpu.PunicaWrapperCPU.add_lora_logits = unless_zero


def _pack_experts_on_reload() -> None:
    """The kernel reads packed weights, but vLLM packs them only when it first makes the kernel."""
    process = UnquantizedFusedMoEMethod.process_weights_after_loading

    def as_if_new(method: UnquantizedFusedMoEMethod, layer: torch.nn.Module) -> None:
        method.moe_kernel = None
        process(method, layer)

    UnquantizedFusedMoEMethod.process_weights_after_loading = as_if_new
