"""The registry of engines, and the keys of the `sampler` section that choose and tune one.

To register an engine, add its backend to `BACKENDS`, its name to `engine`, and its options to the
bases of `EngineSettings`.
"""

from typing import Literal, Self

from pydantic import Field, model_validator

from rollbook_sampler.engines import Backend
from rollbook_sampler.engines.transformers.backend import TransformersBackend, TransformersOptions
from rollbook_sampler.engines.vllm import VllmBackend, VllmOptions

# `auto` takes the first that suits the machine. The last suits any.
BACKENDS: list[Backend] = [VllmBackend(), TransformersBackend()]


class EngineSettings(TransformersOptions, VllmOptions):
    engine: Literal["auto", "transformers", "vllm"] = Field(
        "auto", description="`auto` is vLLM on a GPU, if it is installed, else Transformers."
    )

    @property
    def backend(self) -> Backend:
        """The one that is named. Until the hardware is known, `auto` is the one that suits any."""
        return next((each for each in BACKENDS if each.name == self.engine), BACKENDS[-1])

    def passed_over(self, *, has_gpu: bool) -> dict[Backend, str]:
        """Return the backends that `auto` would prefer but cannot use here, and why not."""
        found = {}
        for backend in BACKENDS if self.engine == "auto" else ():
            if (reason := backend.why_unsuitable(has_gpu=has_gpu)) is None:
                break
            found[backend] = reason
        return found

    def backend_for_hardware(self, *, has_gpu: bool) -> Backend:
        if self.engine != "auto":
            return self.backend
        return BACKENDS[len(self.passed_over(has_gpu=has_gpu))]

    @model_validator(mode="after")
    def _only_its_own_options(self) -> Self:
        if self.engine != "auto":
            own = self.backend.options.model_fields
            for other in BACKENDS:
                keys = [key for key in other.options.model_fields if key not in own]
                self.refuse_idle(keys, f"engine is {other.name}")
        return self
