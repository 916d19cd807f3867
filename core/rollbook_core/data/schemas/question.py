"""Making a question whole: its passages before it, and its choices after it, each only once."""

import json
import re
from string import ascii_uppercase

from rollbook_core.data.rows import ColumnError, brief, fold
from rollbook_core.data.schemas import choices
from rollbook_core.data.schemas.chat import last_user_message
from rollbook_core.data.schemas.context import Prompt
from rollbook_core.data.schemas.numbering import AnswerKey, Numbering, key_among
from rollbook_core.data.schemas.row_view import RowView, is_empty
from rollbook_core.data.schemas.values import contains, structured

ROLES = choices.ROLES | {"context", "loose_context", "subject_matter", "starter_code"}
NUMBERED_IMAGE = re.compile(r"<image[ _]?(\d{1,3})>")
# Of a passage that is an object, only these are shown: its other keys may mark the answer.
_BODIES = (
    *("text", "contexts", "sentences", "content", "contents", "passage", "passage_text"),
    *("paragraph_text", "page_content", "wiki_context", "search_context"),
)
_LABEL_BEFORE = re.compile(
    r"(?<![A-Za-z0-9])(?:([A-Za-z])\s?[.):\]、．）：]+|([A-Z])\s-?|(\d\d?)(?:\)|[.:]\s))\s*$"
)
_POINTS_AT_CODE = re.compile(
    r"\b(?:this|following|above|given|(?:does|will|in|of) the) (?:\w+ )?"
    r"(?:code|program|function|snippet|script)\b|\bcode (?:above|below)\b",
    re.IGNORECASE,
)
_TAG = re.compile(r"[\w./:-]{0,63}\w", re.ASCII)
_OFTEN_TAGS = {"background", "scenario", "situation", "document", "article", "paragraph", "table"}
_OFTEN_TAGS |= {"review", "story", "dialogue", "instructions"}
# With no answer beside it, such a column may be what the prompt asks to be written.
_WRITINGS = {"text", "content", "story", "article", "narrative", "dialogue", "paragraph", "body"}
_WRITINGS |= {"sentence", "abstract", "transcript", "review", "hypothesis"}


def text_of(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(each["content"] for each in prompt)


def with_paragraphs(prompt: Prompt, before: list[str], after: list[str]) -> Prompt:
    """Return the prompt with paragraphs around the user's last words."""
    if isinstance(prompt, str):
        return "\n\n".join(filter(None, [*before, prompt, *after]))
    last = last_user_message(prompt)
    last["content"] = with_paragraphs(last["content"], before, after)
    return prompt


def with_passages(prompt: Prompt, view: RowView, answer: object) -> tuple[Prompt, list[str]]:
    """Return the prompt, and the columns that were added to it."""
    asked, is_mapped = text_of(prompt), "context" in view.mapped
    # A `text` that holds the question is the whole exchange, written out with its answer.
    loose = view.filled("loose_context")
    columns = [each for each in view.filled("context") if is_mapped or not _is_tag(*each)]
    columns += [
        (name, text) for name, text in loose if isinstance(text, str) and not _repeats(text, asked)
    ]
    if answer is not None:
        columns += _subject_matter(view, asked)
    if _has_hint(view):
        columns += view.filled("hint")
    code = view.filled("starter_code")
    shown: dict[str, list[str]] = {}
    for name, value in columns + code:
        for title, body in _passages(name, value, is_mapped=is_mapped):
            is_known = any(body in each for passages in shown.values() for each in passages)
            if not (is_known or contains(asked, body) or (value == answer and not is_mapped)):
                shown.setdefault(name, []).append(f"{title}\n{body}" if title else body)
    is_open = answer is None and choices.ROLES.isdisjoint(view.roles) and not is_mapped
    if is_open and (unsure := [name for name in shown if fold(name) in _WRITINGS]):
        detail = "name it in data.columns.context or in data.columns.completion"
        raise ColumnError(unsure[0], "could be a passage to read or the reply to write", detail)
    before = [each for name in shown if name not in dict(code) for each in shown[name]]
    after = [each for name, _ in code for each in shown.get(name, ())]
    if isinstance(prompt, str) and before and before[-1].endswith(prompt):
        prompt = ""  # the passage ends by asking it
    return with_paragraphs(prompt, before, after), list(shown)


def _is_tag(name: str, value: object) -> bool:
    """`paragraph: 3` says where the question is from, and `scenario: retail` what kind it is."""
    if isinstance(value, str):
        return fold(name) in _OFTEN_TAGS and bool(_TAG.fullmatch(value.strip()))
    return isinstance(value, bool) or (isinstance(value, int | float) and fold(name) != "context")


def _subject_matter(view: RowView, asked: str) -> list[tuple[str, str]]:
    """Return what the question is about, among columns that are often something else."""
    fields, found = view.fields, []
    for name, text in view.filled("subject_matter"):
        if not isinstance(text, str) or (_repeats(text, asked) and len(asked.split()) > 3):
            continue
        if fold(name) == "code":  # also the program that solves it
            is_call = view.roles.get("prompt") == ["input"] and "output" in fields  # CRUXEval
            is_about = is_call or (bool(_POINTS_AT_CODE.search(asked)) and not text.isalnum())
        elif fold(name) == "schema":  # also the reply's
            is_about = "create table" in text.lower()
        else:  # also a name, an address, or a note on the written reply
            is_about = len(text.split()) > 3 and "completion" not in view.roles
        if is_about:
            found.append((name, text))
    return found


def _repeats(text: str, asked: str) -> bool:
    lines = [line for line in asked.split("\n") if len(line) > 8]
    return any(contains(text, line) for line in lines or [asked])


def _has_hint(view: RowView) -> bool:
    """ScienceQA and MMBench call the context of a picture's question its `hint`."""
    is_illustrated = "images" in view.roles or "lecture" in view.fields
    return is_illustrated and not choices.ROLES.isdisjoint(view.roles)


def _passages(name: str, written: object, *, is_mapped: bool) -> list[tuple[str, str]]:
    """Return each passage's title, which may be empty, and its text."""
    value = structured(written)
    found = _table(value) if fold(name) == "table" else _titled(value)
    if found is None and isinstance(written, str):
        found = [("", written)]
    if found is None and (is_mapped or fold(name) == "table"):
        found = [("", json.dumps(value, ensure_ascii=False))]
    if found is None:
        detail = f"{brief(value)}. Name the part to show in data.columns.context"
        raise ColumnError(name, "is not text or a list of passages", detail)
    return [(title, body.strip("\n").rstrip()) for title, body in found if body.strip()]


def _table(value: object) -> list[tuple[str, str]] | None:
    if isinstance(value, dict) and isinstance(value.get("rows"), list):
        value = [value.get("header") or [], *value["rows"]]
    if not isinstance(value, list) or not all(isinstance(row, list) for row in value):
        return None
    return [("", "\n".join(" | ".join(map(str, row)) for row in value))]


def _titled(value: object, title: object = None) -> list[tuple[str, str]] | None:
    if is_empty(value):
        return []
    if isinstance(value, str) or (title is None and isinstance(value, int | float)):
        return [(str(title or ""), str(value))]
    if isinstance(value, dict):
        key = next((key for key in _BODIES if value.get(key) is not None), None)
        if key is None:
            return None
        body, title = value[key], value.get("title")
        if not (isinstance(title, list) and isinstance(body, list) and len(title) == len(body)):
            return _titled(body, title)
        parts = list(map(_titled, body, title))  # Arrow's list of objects is an object of lists
    elif not isinstance(value, list):
        return None
    elif all(isinstance(item, str) for item in value):
        if title is None:
            return [("", "\n".join(value))]
        return [(str(title), " ".join(sentence.strip() for sentence in value))]
    elif len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], list):
        return _titled(value[1], value[0])  # HotpotQA
    else:
        parts = [_titled(item) if isinstance(item, dict | list) else None for item in value]
    return None if None in parts else [passage for part in parts for passage in part or ()]


def with_choices(
    prompt: Prompt, view: RowView, origin: str | None, answer: object, numbering: Numbering
) -> tuple[Prompt, list[str], str | None, object]:
    """Return the prompt with its choices, their columns, where the answer is, and the answer."""
    given = None if origin is None else AnswerKey(origin, answer)
    prompt, listed, letter = _list_choices(prompt, view, given, numbering)
    # A written reply is imitated, so it stays as it is.
    if letter is None or str(letter.value) == str(answer) or origin == "last reply":
        return prompt, listed, origin, answer
    if origin == "answer":
        view.fields["answer"] = answer
    elif origin == "completion" and not str(answer).isdecimal():
        view.fields["reference_completion"] = answer
    return prompt, listed, None if letter.value is None else letter.column, letter.value


def _list_choices(
    prompt: Prompt, view: RowView, answer: AnswerKey | None, numbering: Numbering
) -> tuple[Prompt, list[str], AnswerKey | None]:
    """Return the prompt, the columns added to it, and the right choice's letter if it has one."""
    keys = [
        *filter(None, [answer]),
        *(AnswerKey(*column) for column in view.filled("choice_key")),
    ]
    if (found := choices.choices_of(view, keys[0].value if keys else None)) is None:
        return prompt, [], None
    asked = text_of(prompt)
    labels = _labels_in(asked, found.texts)
    named = found.texts.index(answer.value) if answer and answer.value in found.texts else None
    if named is None:
        keys += [AnswerKey(*column) for column in view.filled("label")]
    index, origin, is_withheld = found.correct, found.columns[0], False
    if index is None and (key := key_among(keys, found)):
        is_withheld = str(key.value) == "-1" and "-1" not in found.texts  # as in test splits
        if named is not None and key is not answer:
            index, origin = named, key.column
        elif not is_withheld:
            index, how = numbering.index_of(key, found, labels[0] if labels else "")
            origin = key.column + how
    if index is None and labels and answer and "letter" in asked:
        index, origin = named, answer.column  # MathVista asks for one, but its answer is the text
    letter = None
    if index is not None:
        letter = AnswerKey(origin, (labels or ascii_uppercase)[index])
    elif is_withheld:
        letter = AnswerKey(origin, None)
    if labels or (letter is None and all(contains(asked, text) for text in found.texts)):
        return prompt, [], letter
    lines = (f"{mark}. {text}" for mark, text in zip(ascii_uppercase, found.texts, strict=False))
    return with_paragraphs(prompt, [], ["\n".join(lines)]), [", ".join(found.columns)], letter


def _labels_in(prompt: str, texts: list[str]) -> list[str] | None:
    """Return the label under which the prompt lists each choice, or None if it does not."""
    prompt, *texts = (NUMBERED_IMAGE.sub("<image>", text) for text in (prompt, *texts))
    labels: dict[int, str] = {}
    # The longest first, as `red` also begins `red and blue`.
    for index, text in sorted(enumerate(texts), key=lambda pair: -len(pair[1])):
        marks = (_LABEL_BEFORE.search(prompt[max(at - 8, 0) : at]) for at in _starts(prompt, text))
        free = {(mark[1] or mark[2] or mark[3]).upper() for mark in marks if mark}
        free -= set(labels.values())
        free &= {*ascii_uppercase[: len(texts)], *map(str, range(len(texts) + 1))}
        if not free:
            return None
        usual = ascii_uppercase[index]
        labels[index] = usual if usual in free else max(free)
    return [labels[index] for index in range(len(texts))]


def _starts(prompt: str, text: str) -> list[int]:
    starts, at = [], prompt.find(text)
    while at >= 0:
        starts.append(at)
        at = prompt.find(text, at + 1)
    return starts
