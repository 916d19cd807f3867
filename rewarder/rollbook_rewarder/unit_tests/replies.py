"""Finding the code in a reply. It is only searched here: even parsing it is left to the sandbox."""

import re
import textwrap
from collections.abc import Sequence

from rollbook_core.models.replies import final_answer

_FENCE = re.compile(r"\s*(`{3,9}|~{3,9}) ?([\w+#-]{0,20})[^`~^]*")
_FENCE_AFTER_TEXT = re.compile(r"(```)([\w+#-]{0,20})$")
_PYTHON = ("python", "python3", "py", "py3")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0|\bread\(0")
_CODE = re.compile(r"[ \t]+\S|(?:def|class|import|from|return) |[\w, ]+ = ")
_DEFINITION = re.compile(r"(?:async def|def|class|import|from) |[@#)\]]|\s|$")


def readings(completion: str, names: Sequence[str], stub: str = "") -> list[str]:
    """Return the programs that a reply may stand for, the likeliest first, or none.

    `names` are what it should define, and `stub` is a function whose body may be all that it gives.
    """
    if not (code := _code(_answer(completion), names)).strip():
        return []
    whole = textwrap.dedent(code)
    if not stub:
        return [whole]
    margin = re.findall(r"(?m)^([ \t]*)\S", stub)[-1] or "    "
    # A chat template or a server often strips the first line's indentation, and only that.
    bodies = (textwrap.indent(whole, margin), code, margin + code.lstrip())
    filled = [f"{stub.rstrip()}\n{body}\n" for body in bodies if body.lstrip("\n")[:1].isspace()]
    # A body may have a variable of its function's name, but then its `return` is no program.
    return [whole, *filled] if _defines(whole, names, indent="") else filled


def python_blocks(text: str) -> list[str]:
    """Return the fenced blocks that are marked as Python, or else those with no mark."""
    marked: list[str] = []
    unmarked: list[str] = []
    lines: list[str] = []
    opening, language = None, ""
    for line in [*text.split("\n"), None]:
        ending = (line or "").rstrip()
        if opening is None:
            if fence := _FENCE.fullmatch(ending) or _FENCE_AFTER_TEXT.search(ending):
                opening, language, lines = fence[1], fence[2].lower(), []
        elif line is None or ending.endswith(opening):  # a block that was cut off ends here too
            block = "\n".join([*lines, ending.rstrip(opening[0])]).rstrip()
            if block and language in ("", *_PYTHON):
                (marked if language else unmarked).append(block)
            opening = None
        else:
            lines.append(line)
    return marked or unmarked


def _answer(completion: str) -> str:
    """Return the final answer, with its first line's indentation."""
    completion = completion.replace("\r\n", "\n")
    answer = final_answer(completion, None)
    before = completion[: max(0, completion.rfind(answer))].rpartition("\n")[2]
    return before + answer if before.isspace() else answer


def _code(answer: str, names: Sequence[str]) -> str:
    blocks, before = python_blocks(answer), re.split(r"(?m)```[ \t]*$", answer)[0]
    # One bare fence after code closes a block that the prompt has opened.
    is_closed = answer.count("```") == 1 and "```\n" in answer and _CODE.match(before)
    if not blocks or is_closed:
        return before
    # The last block is often an example of use, so prefer the last that is a solution.
    solutions = [
        number
        for number, block in enumerate(blocks)
        if (_defines(block, names, indent="[ \t]*") if names else _READS_INPUT.search(block))
    ]
    if not solutions:
        return blocks[-1]
    *earlier, chosen = map(textwrap.dedent, blocks[: solutions[-1] + 1])
    helpers = [
        block
        for block in earlier
        if all(map(_DEFINITION.match, block.split("\n"))) and not _is_draft(block, chosen)
    ]
    return "\n\n".join([*helpers, chosen])


def _is_draft(block: str, chosen: str) -> bool:
    """Whether the chosen block defines anew all that an earlier one does."""
    earlier, later = (set(re.findall(r"(?m)^(?:def|class) (\w+)", x)) for x in (block, chosen))
    return bool(earlier) and earlier <= later


def _defines(code: str, names: Sequence[str], *, indent: str) -> bool:
    name = f"(?:{'|'.join(map(re.escape, names))})"
    pattern = rf"(?m)^(?:{indent}(?:async def|def|class) +{name}\b|{name} *=(?!=))"
    return bool(re.search(pattern, code))
