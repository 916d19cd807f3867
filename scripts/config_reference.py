"""Rewrite the option tables at the end of docs/reference/config.md from the settings classes."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic.fields import FieldInfo

from rollbook.config.extension import EXTENSIONS
from rollbook.config.schema import SECTIONS

PAGE = Path(__file__).parents[1] / "docs/reference/config.md"
MARKER = "<!-- The rest is written by `make docs`. -->\n"


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def tables() -> Iterator[str]:
    extensions = {package_of(type(extension)) for extension in EXTENSIONS}
    for name, settings in SECTIONS.items():
        yield f"\n### `{name}`\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        # A section's own keys come before those that it inherits, and an extension's come last.
        parts = sorted(settings.__mro__, key=lambda part: package_of(part) in extensions)
        own = (key for part in parts for key in vars(part).get("__annotations__", ()))
        for key in dict.fromkeys(key for key in own if key in settings.model_fields):
            field = settings.model_fields[key]
            yield f"| `{key}` | {default(field)} | {field.description}{choices(field)} |\n"


def default(field: FieldInfo) -> str:
    if field.is_required():  # unless the reader of a config fills it in
        return "" if "Default: " in (field.description or "") else "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, ""):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def choices(field: FieldInfo) -> str:
    values = get_args(field.annotation)
    values = get_args(values[0]) if values[1:] == (type(None),) else values
    is_choice = values and all(isinstance(value, str) for value in values)
    return f" One of {', '.join(f'`{value}`' for value in values)}." if is_choice else ""


if __name__ == "__main__":
    before = PAGE.read_text("utf-8")
    after = before.partition(MARKER)[0] + MARKER + "".join(tables())
    if "--check" in sys.argv:
        sys.exit(after != before)
    PAGE.write_text(after, "utf-8")
