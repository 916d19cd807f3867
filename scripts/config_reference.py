"""Rewrite the option tables at the end of docs/config.md from the settings classes."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rollbook.config import Config
from rollbook_rewarder.settings import RewardSettings

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
MARKER = "<!-- The rest is written by `make docs`. -->\n"


def tables() -> Iterator[str]:
    for name, section in Config.model_fields.items():
        settings = RewardSettings if name == "rewards" else section.annotation
        assert settings is not None
        assert issubclass(settings, BaseModel)
        yield f"\n### `{name}`\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        for key, field in settings.model_fields.items():
            yield f"| `{key}` | {default(field)} | {field.description}{choices(field)} |\n"


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def choices(field: FieldInfo) -> str:
    values = getattr(field.annotation, "__args__", ())
    is_choice = values and all(isinstance(value, str) for value in values)
    return f" One of {', '.join(f'`{value}`' for value in values)}." if is_choice else ""


if __name__ == "__main__":
    before = PAGE.read_text("utf-8")
    after = before.partition(MARKER)[0] + MARKER + "".join(tables())
    if "--check" in sys.argv:
        sys.exit(after != before)
    PAGE.write_text(after, "utf-8")
