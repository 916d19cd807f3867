"""What `model.torch_dtype: auto` means on a CPU.

The driver decides, and the run records it. Workers that each asked their own CPU could disagree.
"""

import json

from rollbook.config import Config
from rollbook.launch.machine import has_bfloat16_units, joins_a_cluster
from rollbook_core.models.hub import is_saved_in_bfloat16, model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_storage.db.columns import JsonObject

AUTO_IS_BFLOAT16 = "auto_is_bfloat16"  # a key of a run's identity
_NARROWEST_MODEL = 512  # in a narrower one, products are too little of the time


def gains_from_bfloat16(config: Config, model: ModelSettings) -> bool:
    """Whether this machine runs the workers, and would be faster with no weight rounded."""
    is_usual = model.use_peft and not config.extension and config.sampler.engine != "vllm"
    # A limit of the user's own may have been chosen for float32.
    if model.torch_dtype != "auto" or not is_usual or config.learner.max_logprob_gap:
        return False
    if not has_bfloat16_units() or joins_a_cluster():
        return False
    folder = model_folder(model)
    shape = json.loads((folder / "config.json").read_bytes())
    if shape.get("vision_config"):  # the video recipe learned less in bfloat16
        return False
    width = int((shape.get("text_config") or shape).get("hidden_size") or 0)
    return width >= _NARROWEST_MODEL and is_saved_in_bfloat16(folder)


def with_precision(model: ModelSettings, identity: JsonObject) -> ModelSettings:
    if model.torch_dtype == "auto" and identity.get(AUTO_IS_BFLOAT16):
        return model.model_copy(update={"torch_dtype": "bfloat16"})
    return model
