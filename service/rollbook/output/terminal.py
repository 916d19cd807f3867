"""Showing users' and models' text in a terminal, where it must stay text."""

import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Spell out the characters that would move the cursor or drive the terminal."""

    def spell(match: re.Match[str]) -> str:
        kept = keep_lines and match[0] == "\n"
        return match[0] if kept else match[0].encode("unicode_escape").decode()

    return _CONTROL.sub(spell, text)


def shorten(text: str, width: int, *, keep_end: bool = False) -> str:
    if len(text := printable(text)) <= width:
        return text
    end = width // 2 if keep_end else 0
    return text[: width - 1 - end] + "…" + text[len(text) - end :]


def question(prompt: str) -> str:
    """Return a stored chat prompt's last user message, or a text prompt as it is.

    A chat begins with its system prompt, which tells no two tasks apart.
    """
    from rollbook_core.data.schemas.chat import last_user_message
    from rollbook_core.parsing import load_json

    try:
        messages = load_json(prompt) if prompt.startswith("[{") else []
        content = last_user_message(messages)["content"]
    except (ValueError, KeyError, TypeError):
        return prompt
    return content if content and isinstance(content, str) else prompt


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def size(count: float) -> str:
    unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB")
    return f"{count / unit:.1f} {name}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [min(80, max(map(len, column))) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: object) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, float) and abs(value) < 1e6:
        return format(value, ".6g")
    return printable(str(value))
