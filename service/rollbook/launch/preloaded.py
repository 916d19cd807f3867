"""What the fork server imports. Importing this module anywhere else would only take time."""

import gc
from importlib import import_module

_MODULES = (
    "rollbook.launch.local_launcher",
    "rollbook_learner.worker",
    "rollbook_rewarder.worker",
    "rollbook_sampler.worker",
    "rollbook_sampler.engines.transformers.engine",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)

# These make a million objects. A collector that visited them would copy their pages in each worker.
gc.disable()
for _name in _MODULES:
    import_module(_name)
gc.freeze()
gc.enable()
