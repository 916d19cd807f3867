"""Where a reply states its final answer.

A reply may mark an answer with tags, a box, a cue such as `Answer:`, or a correction such as "No,
wait". The last mark wins. Cues and corrections are only words, and may lead to no answer of the
kind that a rule reads, so a rule takes the first of `statements` in which it finds one.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rollbook_core.models.replies import boxes, last_block, outside_reasoning

_MOST_MARKS = 32
_NEARBY = 80  # characters
_ANSWER_TAGS = ("answer", "ANSWER", "final_answer", "SOLUTION")
_CUE = re.compile(
    r"""
    (?: answers? | (?:correct|right|best|final) \ (?:option|choice) )
    (?: [*_"']{0,3} (?: \ ? [:：=] | \ [-–—]\  )
      | (?: \ (?:to|for) \ [^.:\n]{1,80}? )? [*_]{0,3}
        \ (?: is | are | (?:would|must|should|will|seems\ to|has\ to) \ be ) \b [*_]{0,3} \ ? :?
      | (?P<heading> [*_]{0,3} \ {0,2} \r? \n ) )
    | \b (?: correction: | (?:wait|actually|sorry|no),\ (?:it's|it\ is|it\ should\ be|I\ meant?) )
      (?= \ [*$(\\]* (?-i:[-\dA-Z]) ) | \bactually,? (?= \ \d+ \.? \s* \Z )
    | \b actually,\ (?:I\ think\ )?
      (?= (?:option\ )? \(?[A-Z]\)? \ is\ (?:the\ )? (?:correct|best) )
    | (?P<correction>
        \b (?: no,?\ wait | wait,\ no | on\ second\ thought | scratch\ that
          | I\ made\ an?\ (?:mistake|error) | I\ was\ wrong
          | (?:wait|oops|sorry),\ that(?:'s|\ is)\ (?:wrong|incorrect|not\ right) )
        [.,:!] (?: \s+ it (?:'s|\ is|\ should\ be) \b )? )
    | 答案 [*]{0,2} (?: [是为] [:：]? | [:：] )
    | (?P<hashes> (?<!\#) \#{4} (?!\#) )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_HEADING_OPENS = re.compile(r"(?:\A|\n)[\W_]*(?:(?:the |my )?final )?\Z", re.IGNORECASE)
_NOT_CLAIMED = re.compile(
    r"(?:\b(?:if|whether|unless|suppose|assum(?:e|ing)|hope)(?: that)? (?:\w+ ){1,2}"
    r"|\b(?:wrong|incorrect|other|previous|earlier|first|initial|tempting|your) |\bin"
    r"|\b(?:thought|(?:might|may) think)(?: that)? the |\b(?:if|whether) )\Z",
    re.IGNORECASE,
)
_CONDITION = re.compile(r"\b(?:if|otherwise|had|without)\b", re.IGNORECASE)
_OR_ANOTHER_CUE = re.compile(r"answer.*\bor\s(?:the )?(?:final )?\Z", re.IGNORECASE | re.DOTALL)
# "The answer is correct" and "the answer is not 5" state no answer.
_REMARK = re.compile(
    r"\s*(?:indeed |also |therefore )?(?:not|correct|right|wrong|incorrect|consistent|reasonable"
    r"|based on|verified|confirmed|unique|valid|supported|derived|obtained|given|rounded|in the"
    r"|an? (?:integer|multiple|divisor|factor|number|whole|positive|negative)"
    r"|\d+ (?:more|less|fewer) than)\b",
    re.IGNORECASE,
)
_JSON_STRING = re.compile(r' *"((?:[^"\\\n]|\\.)*+)"')
_BULLETS = re.compile(r"[*\s]*\n[-*•] ")
_ROUGHLY = re.compile(r"\s*(?:about|approximately|roughly|around)\b")
_BARE_NUMBER = re.compile(r" *[-−$]*[\d,./]*\d(?: [a-z]+)?\.? *\r?\n")
_CLOSERS = r"(?:[\s$*]|\\[()\[\],; ]|\\q?quad)*+"
_OR = r"(?:or|maybe|perhaps|possibly)\b(?: (?:maybe|perhaps|possibly)\b)?"
_BETWEEN_BOXES = re.compile(
    rf"{_CLOSERS}[,;]?{_CLOSERS}(?:\\text\{{ ?)?(?P<word>and|{_OR})?(?: ?\}})?{_CLOSERS}"
    r"(?:\w(?:_\w)? ?= ?)?"
)
_ALTERNATIVE = re.compile(rf"{_CLOSERS}[,(]? ?(?:\\text\{{ ?)?{_OR}(?: ?\}})?")
_OR_BEFORE = re.compile(rf"\b{_OR}\s*\Z")
_FONT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{([^{}]*)\}")
# A full stop after an initial or a title ends no sentence, and "Or…" carries one on.
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:St|Mr|Ms|Dr|Mt|Jr|vs|sq|Rs))(?<!\bMrs)(?<!\.\.)\.[*_]{0,3}(?=\s|\Z)"
    r"(?! [Oo]r\b)|。|\n(?![Oo]r\b)"
)
_DISPLAYED = re.compile(r"\\\[.{0,2000}?\\\]|\$\$.{0,2000}?\$\$", re.DOTALL)
_OPENING = re.compile(r"(?:[*_]{1,3}(?=\s|\Z)|[\s:}]|\\?\$(?=\s*\n))*+(?:(?<=\n)[-*•>] )?")
_EMPHASIS = re.compile(r"(?<![\w)*])(\*{1,3}|_{1,2}|`)(?=[^\s*_`])([^\n]{1,200}?)(?<=\S)\1(?!\w)")
_STRAY_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(-])")


@dataclass(frozen=True)
class Statement:
    """`text` is a box's content, all that follows a cue, or a whole reply or tagged block."""

    mark: Literal["box", "cue", "correction", "tag", "none"]
    text: str
    after: str = ""  # the start of what follows a box, which may be its unit


def statements(completion: str, schema: str | None = None) -> Iterator[Statement]:
    """Yield the places that may hold the final answer, the latest first."""
    text, is_cut_off = outside_reasoning(completion)
    for each in _in_schema(text, schema) if schema else _anywhere(text):
        if each.mark not in ("none", "correction") or not is_cut_off:
            yield each


def first_sentence(text: str) -> str:
    if displayed := _DISPLAYED.match(text):
        return displayed[0]
    end = _SENTENCE_END.search(text)
    return (text[: end.start()] if end else text).strip()


def without_emphasis(text: str) -> str:
    """Remove Markdown's emphasis, but not the stars of `2**3`, `a*b` or `A*`."""
    return _STRAY_BOLD.sub("", _EMPHASIS.sub(r"\2", text))


def without_fonts(text: str) -> str:
    return _FONT.sub(r"\1", _FONT.sub(r"\1", text))


def _in_schema(text: str, schema: str) -> Iterator[Statement]:
    if schema != "boxed":
        yield from _in_tag(text, schema)
    elif box := _last_box(text):
        yield box[0]


def _anywhere(text: str) -> Iterator[Statement]:
    text = text.replace("<|begin_of_box|>", "\\boxed{").replace("<|end_of_box|>", "}")
    if tag := next((tag for tag in _ANSWER_TAGS if last_block(text, tag) is not None), None):
        yield from _boxes_and_cues(text.rpartition(f"</{tag}>")[2], None)
        yield from _in_tag(text, tag)
    else:
        yield from _boxes_and_cues(text, Statement("none", text))


def _in_tag(text: str, tag: str) -> Iterator[Statement]:
    if (content := last_block(text, tag)) is None:
        return
    start = text.rfind(f"<{tag}>", 0, text.rfind(f"</{tag}>"))
    _, follows_another, between = text[:start].rpartition(f"</{tag}>")
    if not (follows_another and _OR_BEFORE.search(between[-_NEARBY:])):
        yield from _boxes_and_cues(content.strip(), Statement("tag", content.strip()))


def _boxes_and_cues(text: str, unmarked: Statement | None) -> Iterator[Statement]:
    box, end = _last_box(text) or (None, 0)
    for cued in _after_cues(text[end:]):
        if not (box and _ROUGHLY.match(cued.text)):  # an estimate does not replace an exact answer
            yield cued
    if last := box or unmarked:
        yield last


def _last_box(text: str) -> tuple[Statement, int] | None:
    """Return the last box and its end. Boxes that are listed together are one answer."""
    # An empty box is the prompt's instruction, repeated.
    found = deque((box for box in boxes(text) if box.content != ""), maxlen=_MOST_MARKS)
    if not found:
        return None
    last = first = found.pop()
    if last.content is None:  # it was cut off, so 12 may be the start of 125
        return Statement("box", ""), last.end
    content = last.content
    for box in reversed(found):
        between = text[box.end : first.start]
        joint = _BETWEEN_BOXES.fullmatch(between)
        if not joint or ("\n" in between and not joint["word"]):
            break
        if box.content != first.content:
            separator = ", " if joint["word"] in (None, "and") else " or "
            content = f"{box.content}{separator}{content}"
        first = box
    after = text[last.end : last.end + _NEARBY]
    if other := _ALTERNATIVE.match(after):
        alternative = first_sentence(after[other.end() :].strip())
        if re.match(r"[-\d$\\(A-Z]|[a-z](?![a-z ])", alternative):
            content = f"{content} or {alternative}"
    return Statement("box", content.strip(), after), last.end


def _after_cues(text: str) -> Iterator[Statement]:
    for cue in reversed(deque(_CUE.finditer(text), maxlen=_MOST_MARKS)):
        before, rest = text[max(0, cue.start() - _NEARBY) : cue.start()], text[cue.end() :]
        if not _is_claim(cue, before, rest):
            continue
        if _OR_ANOTHER_CUE.search(before):  # "Answer: 1 or Answer: 2" settles on neither
            yield Statement("box", "")
        if '"' in cue[0] and (quoted := _JSON_STRING.match(rest)):
            rest = quoted[1].replace("\\\\", "\\")
        if _BULLETS.match(rest):
            rest = re.sub(r"(?<=\S)\n[-*•] ", ", ", rest)
        if rest := _OPENING.sub("", rest, count=1).strip():
            yield Statement("correction" if cue["correction"] else "cue", rest)


def _is_claim(cue: re.Match[str], before: str, rest: str) -> bool:
    """Tell a cue that gives the reply's answer from one that only speaks of an answer."""
    if cue["hashes"]:  # with more lines under it, this is a Markdown heading
        return "\n" not in rest.strip() or bool(_BARE_NUMBER.match(rest))
    if cue["heading"]:
        return bool(_HEADING_OPENS.search(before))
    if _NOT_CLAIMED.search(before) or (cue[0].endswith("=") and "```" in rest):
        return False
    if cue["correction"] or cue[0].endswith(":"):
        return True
    sentence = first_sentence(rest[:_NEARBY])
    if "would" in cue[0] and _CONDITION.search(_SENTENCE_END.split(before)[-1] + sentence):
        return False
    if re.match(r"[^?]{1,20}\? \S", sentence):  # "So the answer is 17? Let me check."
        return False
    # With nothing before it to remark on, "the answer is right" means not left.
    return not (_REMARK.match(rest) and (before[4:] or " " in rest.strip()))
