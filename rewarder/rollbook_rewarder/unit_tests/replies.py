"""Finding the blocks of code in a reply. They are only searched here: the sandbox parses them."""

import re
import textwrap
from functools import cache

from rollbook_core.models.replies import final_answer
from rollbook_rewarder.unit_tests.inside.assembly import Readings

_FENCE = re.compile(r"(?m)(^[ \t]*)?(`{3,9}|~{3,9})(?= ?([\w+#-]{0,20})(.{0,200}))")
_PYTHON = ("python", "python3", "py", "py3")
_KEYWORDS = ("def", "class", "import", "from")
_STATEMENT = re.compile(
    r"(?:async|def|class|import|from|return) |(?:for|while|if|with|try)\b.*:|@[\w(]|\"\"\"|[\w.]+\("
    r"|[\w, ]+(?: = |=.*\()"  # but not `title=f.py`
)
_COMMENTS = re.compile(r"(?:#.*\n|\n)*+")
_STRING = (
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"""|"(?:[^"\\\n]|\\.)*+"'
    r"|'''(?:[^'\\]|\\[\s\S]|'(?!''))*+'''|'(?:[^'\\\n]|\\.)*+'|\\."
)
_MAX_BLOCKS = 100


def readings(completion: str, stub: str = "") -> list[Readings]:
    """Return how each block may be read. `stub` is a function whose body may be all that it has."""
    found = []
    for code, is_closed in _code(_answer(completion))[-_MAX_BLOCKS:]:
        texts = [code]
        # A model that goes on to the token limit ends in half of another definition.
        if not is_closed and (starts := list(re.finditer(r"\n(?:def|class) ", code))):
            texts.append(code[: starts[-1].start()])
        bodies = [body for text in texts for body in _as_bodies(text, stub)] if stub else []
        found.append(([textwrap.dedent(text) for text in texts], bodies, is_closed))
    return found


def python_blocks(text: str) -> list[str]:
    """Return the fenced blocks that are marked as Python, or else those with no mark."""
    marked, unmarked = _fenced(text)
    return [code for code, _ in marked or unmarked]


def _answer(completion: str) -> str:
    """Return the final answer, with its first line's indentation."""
    completion = completion.replace("\r\n", "\n")
    answer = final_answer(completion, None)
    before = completion[: max(0, completion.rfind(answer))].rpartition("\n")[2]
    return before + answer if before.isspace() else answer


def _code(answer: str) -> list[tuple[str, bool]]:
    """Return each block, and whether a fence closes it."""
    comments = _COMMENTS.match(answer)
    start = comments.end() if comments else 0
    if answer[start:].startswith((" ", "\t")) or _STATEMENT.match(answer, start):
        end, after = _closing(answer, 0, "```")
        if end == len(answer) and not re.search(r"(?m)^[ \t]*~~~", answer):
            return [(answer, False)]
        # An odd fence after code closes a block that the prompt has opened.
        if answer.count("```") % 2 and not answer[after : after + 1].isalnum() and after > end:
            return [(answer[:end].rstrip(), True), *_fenced(answer[after:])[0]]
    marked, unmarked = _fenced(answer)
    bare = re.split(r"(?m)```[ \t]*$", answer)[0]
    return marked or unmarked or ([(bare, False)] if bare.strip() else [])


def _fenced(text: str) -> tuple[list[tuple[str, bool]], list[tuple[str, bool]]]:
    """Return the blocks that are marked as Python, and those with no mark."""
    marked: list[tuple[str, bool]] = []
    unmarked: list[tuple[str, bool]] = []
    position = 0
    while fence := _FENCE.search(text, position):
        position = fence.end()
        if opening := _opening(text, fence):
            language, start = opening
            end, position = _closing(text, start, fence[2])
            if (code := text[start:end].rstrip()) and language in ("", *_PYTHON):
                (marked if language else unmarked).append((code, end < len(text)))
    return marked, unmarked


def _opening(text: str, fence: re.Match[str]) -> tuple[str, int] | None:
    """Return a block's language and where its code starts, or None if the fence opens none."""
    starts_line, language, rest = fence[1] is not None, fence[3].lower(), fence[4]
    if language in _PYTHON and _STATEMENT.match(code := rest.lstrip()):
        return language, fence.end(4) - len(code)
    is_alone = starts_line and not re.search("[`~^]", rest)
    if is_alone and language in _KEYWORDS:
        return "", fence.start(3)
    if is_alone or (fence[2][0] == "`" and not rest.strip()):
        return language, text.find("\n", fence.end()) + 1 or len(text)
    return None


def _closing(text: str, start: int, fence: str) -> tuple[int, int]:
    """Return where a block's code ends, and where to look for the next. It may be cut off."""
    for token in _tokens(fence).finditer(text, start):
        if token["fence"]:
            opens_another = text[token.end() : token.end() + 8].partition("\n")[0] in _PYTHON
            return token.start(), token.start() if opens_another else token.end()
    return len(text), len(text)


@cache
def _tokens(fence: str) -> re.Pattern[str]:
    """Strings and comments are matched too, since a fence in one of them closes nothing."""
    return re.compile(rf"(?m)(?P<fence>{fence}+)|{_STRING}|#(?:(?!{fence}[ \t]*$).)*+")


def _as_bodies(code: str, stub: str) -> list[str]:
    margin = re.findall(r"(?m)^([ \t]*)\S", stub)[-1] or "    "
    # A chat template or a server often strips the first line's indentation, and only that.
    bodies = (textwrap.indent(textwrap.dedent(code), margin), code, margin + code.lstrip())
    return [f"{stub.rstrip()}\n{body}\n" for body in bodies if body.lstrip("\n")[:1].isspace()]
