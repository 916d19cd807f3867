"""Small JSON files as people save them: with comments, trailing commas, a BOM or in UTF-16."""

import json
import re
from pathlib import Path
from typing import Any

import json5

from rollbook_core.errors import ConfigError
from rollbook_core.parsing import TooDeepError, load_json, unique_keys

MAX_FILE_BYTES = 2**20
_MAX_DEPTH = 32


def read_json(file: Path, where: str, example: str, parse_float: type = float) -> Any:
    """Errors begin with `where` and quote no values, as the file may hold secrets."""
    text = _read(file, where, example)
    try:
        content = json5.loads(
            text, parse_float=parse_float, object_pairs_hook=lambda pairs: unique_keys([*pairs])
        )
        # json5 leaves an escaped emoji in two halves. The way through JSON joins them.
        return load_json(json.dumps(content), max_depth=_MAX_DEPTH)
    except (RecursionError, TooDeepError):
        raise ConfigError(f"{where} is nested too deeply.") from None
    except ValueError as error:  # json5 keeps only the text of an error, a hook's too
        if str(error).endswith("twice in one object"):
            raise ConfigError(f"{where} has {error}. Keep one.") from None
        found = re.search(r":(\d+) .* column (\d+)", str(error), re.DOTALL)
        place = f" at line {found[1]}, column {found[2]}" if found else ""
        raise ConfigError(f"{where} is not valid JSON{place}.") from None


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
