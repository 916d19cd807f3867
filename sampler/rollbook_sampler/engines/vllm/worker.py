"""Set-up inside each vLLM worker. Only vLLM imports this, which it does before loading a model."""

import contextlib
import os
import shutil
import threading
import time

import psutil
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


threading.Thread(target=_exit_with_owner, name="exit-with-owner", daemon=True).start()
if current_platform.is_cpu():
    from rollbook_sampler.engines.vllm.cpu_backend import correct_cpu_backend

    correct_cpu_backend()
