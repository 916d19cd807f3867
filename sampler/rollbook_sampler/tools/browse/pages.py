"""The pages in a tool's result."""

import json
import re
from collections.abc import Callable

SEPARATOR = "\n=======\n"
MAX_PAGES = 16  # a page can hold separators of its own, and each part costs a request
# Inside JSON text the line breaks around a separator are escaped.
_SEPARATOR = re.compile(r"(?:\n|\\n)=======(?:\r?\n|(?:\\r)?\\n)")


def unwrap(content: str) -> tuple[str, Callable[[str], str]]:
    """Return the text of `{"result": text}`, or all the content, and a way to put text back."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, dict) and len(value) == 1:
        [(key, text)] = value.items()
        if isinstance(text, str):
            return text, lambda new: json.dumps({key: new}, ensure_ascii=False)
    return content, str


def split_pages(text: str) -> list[str]:
    return [page for page in _SEPARATOR.split(text, MAX_PAGES - 1) if page.strip()]
