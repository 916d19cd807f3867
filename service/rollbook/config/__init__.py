"""The run config: a YAML file, `key=value` overrides, and the checks between sections."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from rollbook.config.messages import explain
from rollbook.config.reading import find_config, read_with_templates
from rollbook.config.schema import Config
from rollbook_core.errors import ConfigError

__all__ = ["Config", "load_config"]


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    path = find_config(str(source))
    values, origins, templates = read_with_templates(path, overrides)
    if isinstance(values.setdefault("run", {}), dict):
        values["run"].setdefault("name", path.stem)
    try:
        return Config.model_validate(values).written_with(templates)
    except ValidationError as error:
        raise ConfigError(explain(error, origins, str(path))) from None
