"""Finding where a bracket closes, in one pass that skips strings and comments."""

import re

from rollbook_sampler.tool_parsers.limits import MAX_CHARACTERS, MAX_DEPTH, MalformedError

# The closing quote is optional, or each unclosed string would be scanned again from the next quote.
_STRING = r""" "(?:[^"\\]++|\\.)*+"? | '(?:[^'\\]++|\\.)*+'? """
_LONG_STRING = " | ".join(
    rf"{quote}{{3}} (?:[^{quote}\\]++|\\.|{quote}(?!{quote}{{2}}))*+ (?:{quote}{{3}})?"
    for quote in "\"'"
)
JSON_COMMENT = r"//[^\n]*+ | /\*(?:[^*]++|\*(?!/))*+(?:\*/)?"
PYTHON_TEXT = rf"{_LONG_STRING} | {_STRING} | \#[^\n]*+"

JSON = re.compile(rf"([\[{{]) | ([\]}}]) | {_STRING} | {JSON_COMMENT}", re.X | re.S)
PYTHON = re.compile(rf"([\[{{(]) | ([\]}})]) | {PYTHON_TEXT}", re.X | re.S)


def end_of_bracket(text: str, start: int, language: re.Pattern[str] = JSON) -> int:
    """Return the position after the bracket that closes the one at `start`."""
    depth = 0
    for token in language.finditer(text, start, start + MAX_CHARACTERS):
        if token.lastindex:
            depth += 1 if token.lastindex == 1 else -1
            if depth == 0:
                return token.end()
            if depth > MAX_DEPTH:
                raise MalformedError(f"The call is nested more than {MAX_DEPTH} deep.")
    if len(text) - start > MAX_CHARACTERS:
        raise MalformedError(f"The call is longer than {MAX_CHARACTERS} characters.")
    raise MalformedError("The call has a bracket or a quote that is never closed.")
