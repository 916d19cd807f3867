"""What runs inside each vLLM worker. Only vLLM imports this, before it loads a model."""

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.platforms import current_platform

from rollbook_core.models.settings import ModelSettings
from rollbook_core.weights.model_files import ModelFiles
from rollbook_core.weights.patches import Changes
from rollbook_core.weights.shards import ShardFiles
from rollbook_sampler.engines.vllm import patching
from rollbook_sampler.engines.vllm.held_weights import Piece, adapter_pieces, model_pieces
from rollbook_sampler.engines.vllm.launch import OWNER_VARIABLE, SCRATCH_VARIABLE


class Extension:
    """vLLM mixes this into its worker class, whose methods `collective_rpc` calls by name."""

    model_runner: Any
    model_config: Any
    reload_weights: Any

    def open_base_files(self, folder: str, settings: dict[str, Any], text_part: bool) -> None:
        """vLLM's loader knows tensors by the names that the base model's files give them."""
        model = ModelSettings.model_construct(**settings).with_text_part(text_part)
        self._base_files = ModelFiles(Path(folder), model, self.model_config.dtype)

    def load_shards(self, folder: str) -> None:
        self.reload_weights(weights_iterator=self._base_files.stored_from(ShardFiles(Path(folder))))

    def why_no_patches(self) -> str | None:
        return patching.why_no_patches(self.model_runner.get_model())

    def apply_patch(self, folder: str) -> str | None:
        model = self.model_runner.get_model()
        refusal = patching.apply_patch(model, Changes(Path(folder)), self._base_files)
        # Loading nothing has vLLM drop what it has cached of the old weights.
        self.reload_weights(weights_iterator=[], is_checkpoint_format=False)
        return refusal

    def held_model(self, dtype: str) -> list[Piece]:
        return list(model_pieces(self.model_runner.get_model(), getattr(torch, dtype)))

    def held_adapter(self, adapter_id: int) -> list[Piece]:
        manager = self.model_runner.lora_manager._adapter_manager
        return list(adapter_pieces(manager, adapter_id, self.model_config.dtype))


def _exit_with_owner() -> None:
    """vLLM's processes would outlive a killed sampler, and keep its GPUs."""
    with contextlib.suppress(psutil.NoSuchProcess):
        owner = psutil.Process(int(os.environ[OWNER_VARIABLE]))
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
    os._exit(1)


threading.Thread(target=_exit_with_owner, name="exit-with-owner", daemon=True).start()
if current_platform.is_cpu():
    from rollbook_sampler.engines.vllm.cpu_backend import correct_cpu_backend

    correct_cpu_backend()
