"""Set-up inside each vLLM worker. Only vLLM imports this, which it does before loading a model."""

import contextlib
import os
import shutil
import threading
import time

import psutil
import torch
from torch import Tensor
from vllm.platforms import current_platform

from rollbook_sampler.engines.vllm.launch import OWNER_VARIABLE, SCRATCH_VARIABLE


class Extension:
    """Named as `worker_extension_cls`, the one way to have every worker import a module."""


def _exit_with_owner() -> None:
    """vLLM's processes would outlive a killed sampler, and keep its GPUs."""
    with contextlib.suppress(psutil.NoSuchProcess):
        owner = psutil.Process(int(os.environ[OWNER_VARIABLE]))
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
    os._exit(1)


def _prepare_cpu() -> None:
    from vllm import _custom_ops

    # oneDNN multiplies by a packed copy of each weight. A reload misses a tied `lm_head`'s copy.
    _custom_ops._supports_onednn = False
    # vLLM compiles parts of its sampler even in eager mode, which is slow and needs a compiler.
    torch.compiler.set_stance("force_eager")
    _spare_rows_without_adapter()


def _spare_rows_without_adapter() -> None:
    """In vLLM 0.32, a row with no adapter has slot -1, and on a CPU so gets the last slot's."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    shrink = lora_ops.bgmv_shrink

    def masked(inputs: Tensor, weights: Tensor, out: Tensor, slots: Tensor, *rest: float) -> None:
        shrink(inputs, weights, out, slots, *rest)
        out.masked_fill_(slots[:, None] < 0, 0)

    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = masked


threading.Thread(target=_exit_with_owner, name="exit-with-owner", daemon=True).start()
if current_platform.is_cpu():
    _prepare_cpu()
