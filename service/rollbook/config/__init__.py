"""The run config: a YAML file or a dict, `key=value` overrides, and the checks between sections.

`load_config` reads the file (reading.py), fills in `${NAME}` (variables.py) and validates the
result as a `Config` (schema.py, and combinations.py between sections). messages.py turns a failure
into a sentence that names the file and line. Each section's own options are declared by the
component that reads them. effects.py says which settings decide a run's weights, and extension.py
registers methods that change the model.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollbook.config.messages import explain
from rollbook.config.reading import (
    IN_A_MAPPING,
    Override,
    find_config,
    read_with_templates,
    without_secrets,
)
from rollbook.config.schema import Config
from rollbook_core.errors import ConfigError

__all__ = ["Config", "load_config"]


def load_config(
    source: str | Path | Mapping[str, Any], overrides: Sequence[Override] = ()
) -> Config:
    """Load a file, a bundled config's name, or a mapping that holds what a file would."""
    found = source if isinstance(source, Mapping) else find_config(str(source))
    values, origins, templates = read_with_templates(found, overrides)
    if isinstance(values.setdefault("run", {}), dict):
        values["run"].setdefault("name", found.stem if isinstance(found, Path) else _program_name())
    try:
        config = Config.model_validate(values).written_with(templates)
    except ValidationError as error:
        where = str(found) if isinstance(found, Path) else IN_A_MAPPING
        raise ConfigError(explain(error, origins, where)) from None
    typed = [each for each in overrides if isinstance(each, str)]
    if isinstance(found, Path) and len(typed) == len(overrides):
        return config.started_with([str(source), *map(without_secrets, typed)])
    return config


def _program_name() -> str:
    """A config with no file is named after the script that made it."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return re.sub(r"[^\w-]", "_", Path(file).stem).lstrip("-") if file else "notebook"
