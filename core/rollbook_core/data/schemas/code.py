"""Rows that ask for code, and hold the tests that it must pass, as MBPP's do."""

import builtins
import re

from rollbook_core.data.rows import fold
from rollbook_core.data.schemas.context import Prompt
from rollbook_core.data.schemas.question import with_paragraphs
from rollbook_core.data.schemas.row_view import RowView
from rollbook_core.data.schemas.values import structured

_CALLED = re.compile(r"(?<![\w.])([^\W\d]\w*) ?\(")
_STRING = re.compile(r"""'[^'\n]*'|"[^"\n]*\"""")


def read_roles(view: RowView) -> str | None:
    """Return the column of tests, if there is one. Beside it, `text` asks and `code` solves."""
    tests = next((name for name in view.fields if fold(name) == "testlist"), None)
    if tests is None:
        return None
    roles = view.roles = dict(view.roles)
    if "subject_matter" in roles:
        roles["subject_matter"] = [name for name in roles["subject_matter"] if fold(name) != "code"]
    texts = [name for name in roles.get("loose_context", ()) if fold(name) == "text"]
    if texts and "prompt" not in view.mapped and not (view.name("prompt") or view.name("messages")):
        roles["prompt"] = texts
        roles["loose_context"] = [name for name in roles["loose_context"] if name not in texts]
    return tests


def with_example(prompt: Prompt, view: RowView, tests: str) -> Prompt | None:
    """MBPP's text does not name the function, which only its tests do. Then show the first."""
    if not isinstance(prompt, str) or not prompt or "prompt" in view.mapped:
        return None  # a chat, or a column that the user chose, is final
    listed = structured(view.fields.get(tests))
    if not isinstance(listed, list) or not listed or not isinstance(first := listed[0], str):
        return None
    called = set(_CALLED.findall(_STRING.sub("", first))) - {"assert", "not", "in", "and", "or"}
    solution = str(view.fields.get("code"))  # one of MBPP's defines a `sum`
    names = {name for name in called if name not in vars(builtins) or f"def {name}(" in solution}
    if not names or any(_is_named(name, prompt) for name in names):
        return None
    return with_paragraphs(prompt, [], [f"It must pass tests such as this one:\n{first.strip()}"])


def _is_named(name: str, text: str) -> bool:
    """In "find the sum of", `sum` is only a word."""
    as_code = rf"\b{name}\(|[`'\"]{name}[`'\"]|\b(?:function|class|def|called|named) {name}\b"
    return bool(re.search(rf"\b{name}\b" if "_" in name else as_code, text))
