"""The `data` section of the config."""

from typing import Self

from pydantic import Field, model_validator

from rollbook_core.settings import Section


class DataSettings(Section):
    train: str = Field(min_length=1, description="A task file, or `builtin:arithmetic`.")
    eval: str | None = Field(None, description="Held-out tasks, likewise. Never trained on.")
    system_prompt: str | None = Field(None, description="Added to prompts that have none.")
    shuffle: bool = Field(True, description="A new seeded order each epoch, else file order.")
    epochs: int | None = Field(
        None, ge=1, description="Passes over the tasks. Unset: until `learner.max_steps`."
    )
    max_eval_tasks: int | None = Field(None, ge=1, description="Use only the first N eval tasks.")

    @model_validator(mode="after")
    def _eval_options_need_eval(self) -> Self:
        if self.eval is None:
            self.refuse_idle(["max_eval_tasks"], "eval is set")
        return self
