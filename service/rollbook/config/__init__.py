"""The run config: a YAML file, `key=value` overrides, and the checks between sections.

`load_config` reads the file (reading.py), fills in `${NAME}` (variables.py) and validates the
result as a `Config` (schema.py). messages.py turns a failure into a sentence that names the file
and line. Each section's own options are declared by the component that reads them. effects.py says
which settings decide a run's weights, and extension.py registers methods that change the model.
"""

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
