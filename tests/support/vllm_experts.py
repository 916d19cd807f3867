"""Lets vLLM's CPU build record experts, so that the rest of that path can be tested for real.

vLLM records only in its second model runner, which needs Triton. This makes the same few calls from
the first one. The routers' capture, the store of cached blocks, the scheduler and the outputs are
vLLM's own. Name `Extension` as `worker_extension_cls`.
"""

from types import SimpleNamespace

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

from rollbook_sampler.engines.vllm.worker import Extension

__all__ = ["Extension"]

_execute, _sample = CPUModelRunner.execute_model, CPUModelRunner.sample_tokens


def _execute_model(runner, step, *arguments):
    if not hasattr(runner, "recorder"):
        runner.recorder = get_aux_output_connector(
            model=runner.model,
            vllm_config=runner.vllm_config,
            kv_cache_config=runner.kv_cache_config,
        )
    runner.recorder.begin_step(step.aux_output_connector_metadata)
    runner.scheduled = step.num_scheduled_tokens
    return _execute(runner, step, *arguments)


def _sample_tokens(runner, *arguments):
    names = list(runner.input_batch.req_ids)
    batch = SimpleNamespace(
        req_ids=names,
        query_start_loc_np=np.cumsum([0, *(runner.scheduled[name] for name in names)]),
        num_computed_tokens_np=runner.input_batch.num_computed_tokens_cpu[: len(names)].copy(),
    )
    pending, output = runner.recorder.prepare_output(batch), _sample(runner, *arguments)
    sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
    pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
    output.aux_output_connector_output = pending.process_output()
    return output


CPUModelRunner.execute_model, CPUModelRunner.sample_tokens = _execute_model, _sample_tokens
VllmConfig._verify_aux_output_compatibility = lambda _: None  # which asks for the second runner
