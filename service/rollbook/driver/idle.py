"""Refusing an option that has nothing to act on, once the config itself has been accepted."""

from collections.abc import Iterable

from rollbook_core.config import Section
from rollbook_core.errors import ConfigError


def refuse_idle(name: str, section: Section, keys: Iterable[str], unless: str) -> None:
    try:
        section.refuse_idle(keys, unless)
    except ValueError as error:
        raise ConfigError(f"{name}.{error}") from None
