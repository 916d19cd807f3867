"""What the tests' fork server does once, which each of hundreds of workers would do again."""

import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

for module in (
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "transformers.models.auto.image_processing_auto",
    "transformers.models.auto.video_processing_auto",
    "rollbook.preflight.media",
):
    importlib.import_module(module)
get_checkpoint_conversion_mapping("llama")  # its first call compiles a thousand patterns
gc.freeze()
