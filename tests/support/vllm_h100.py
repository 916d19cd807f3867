"""The makers' vLLM wheel, made to believe that it has H100s.

It can then build its engine config, and build a small model with its LoRA layers in the CPU's
memory. No kernel runs. The wheel replaces any other vLLM, so it needs a process of its own.
"""

import os
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import torch

WHEEL = Path(__file__).parents[2] / ".tools" / "vllm"  # where scripts/install-vllm-wheel puts it
MEMORY = 81559 << 20
_PUNICA = "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"


def import_wheel(cache):
    assert "vllm" not in sys.modules, "another vLLM has been imported in this process"
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_CACHE_ROOT=str(cache), VLLM_PLUGINS="")
    sys.path.insert(0, str(WHEEL))
    for library in WHEEL.glob("vllm/**/*.so"):
        name = ".".join([*library.relative_to(WHEEL).parent.parts, library.name.split(".")[0]])
        sys.modules[name] = types.ModuleType(name)
    torch.ops._C = MagicMock()  # the operators that those libraries would have registered
    torch.library.register_fake = lambda *_, **__: lambda function: function
    torch.accelerator.empty_cache = lambda: None
    torch.accelerator.max_memory_allocated = lambda *_: 0
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    torch.cuda.current_device = lambda: "cpu"

    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class H100(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100 80GB HBM3")
        get_device_total_memory = classmethod(lambda cls, device_id=0: MEMORY)
        num_compute_units = classmethod(lambda cls, device_id=0: 132)
        device_count = classmethod(lambda cls: 8)
        is_pin_memory_available = classmethod(lambda cls: False)
        is_cumem_allocator_available = classmethod(lambda cls: True)
        # It only launches kernels, and the GPU's needs Triton.
        get_punica_wrapper = classmethod(lambda cls: _PUNICA)

    platforms.current_platform = H100()

    from vllm.model_executor.layers.fused_moe import GateLinear
    from vllm.model_executor.models import registry
    from vllm.triton_utils import triton

    triton.Config = lambda kwargs, **more: types.SimpleNamespace(kwargs=kwargs, **more)
    registry._run_in_subprocess = lambda inspect: inspect()  # where there would be no H100
    GateLinear._register_sm90_bf16x3_warmup = lambda self: None  # which imports a kernel


def build_model(config, scratch):
    """Load the model as a worker does. Return it, and the manager of its adapters if it has one."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
    from vllm.model_executor.model_loader import get_model

    cpu, manager = torch.device("cpu"), None
    config.device_config.device = cpu
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
        distributed.destroy_model_parallel()  # the last model's, whose weight loaders asked it
        distributed.initialize_model_parallel(backend="gloo")
        model = get_model(vllm_config=config)
        if config.lora_config:
            manager = LRUCacheWorkerLoRAManager(config, cpu, model.embedding_modules)
            manager.create_lora_manager(model, config)
    return model, manager
