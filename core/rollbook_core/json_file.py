"""Small JSON files as people save them: with comments, trailing commas, a BOM or in UTF-16."""

import json
import re
from pathlib import Path
from typing import Any

import json5

from rollbook_core.errors import ConfigError

MAX_FILE_BYTES = 2**20
_DEEPEST = 32
_PLAIN = (str, int, float, type(None))


def read_json(file: Path, where: str, example: str, parse_float: type = float) -> Any:
    """Errors begin with `where` and quote no values, as the file may hold secrets."""
    level = [content := _parse(_read(file, where, example), where, parse_float)]
    for _ in range(_DEEPEST):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [v for each in inside if not isinstance(each, _PLAIN) for v in each]
    if level:
        raise ConfigError(f"{where} is nested too deeply.")
    return content


def _read(file: Path, where: str, example: str) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{where}: {error.strerror} (looked from {Path.cwd()}).") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{where} is larger than 1 MiB.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{where}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    if not text.strip():
        raise ConfigError(f"{where} is empty. Write it as {example}.")
    return text


def _parse(text: str, where: str, parse_float: type) -> Any:
    def without_repeats(pairs: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise ConfigError(f"{where} has the key {key!r} twice in one object. Keep one.")
            values[key] = value
        return values

    options: Any = {"object_pairs_hook": without_repeats, "parse_float": parse_float}
    try:
        try:
            return json.loads(text, **options)
        except json.JSONDecodeError:
            return json5.loads(text, **options)  # far slower, so only for what needs it
    except RecursionError:
        raise ConfigError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        if isinstance(error, ConfigError):
            raise
        if "twice in one object" in str(error):  # json5 keeps only the text of a hook's error
            raise ConfigError(str(error)) from None
        found = re.search(r":(\d+) .* column (\d+)", str(error), re.DOTALL)
        place = f" at line {found[1]}, column {found[2]}" if found else ""
        raise ConfigError(f"{where} is not valid JSON{place}.") from None
