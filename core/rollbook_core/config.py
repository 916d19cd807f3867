"""The base of every config section."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict

from rollbook_core.errors import ConfigError


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Return those of `keys` that differ from their defaults."""
        fields = type(self).model_fields
        return [
            key
            for key in keys
            if getattr(self, key) != fields[key].get_default(call_default_factory=True)
        ]

    def refuse_idle(self, keys: Iterable[str], unless: str, *, prefix: str = "") -> None:
        """Refuse options that would do nothing; `unless` says what would make them act."""
        if idle := self.changed(keys):
            raise ValueError(
                f"{prefix}{idle[0]} has no effect unless {unless}. Remove it, or change that."
            )


def refuse_idle(name: str, section: Section, keys: Iterable[str], unless: str) -> None:
    """The same, for what is known only after the config was accepted, such as the model."""
    try:
        section.refuse_idle(keys, unless, prefix=f"{name}.")
    except ValueError as error:
        raise ConfigError(str(error)) from None
