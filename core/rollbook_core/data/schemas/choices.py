"""A multiple-choice row's choices, in the many shapes that data sets give them."""

import random
import re
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from rollbook_core.data.names import ALIASES
from rollbook_core.data.rows import ColumnError, brief, fold
from rollbook_core.data.schemas.row_view import RowView, correct_flags, is_empty
from rollbook_core.data.schemas.values import structured
from rollbook_core.types import derive_seed

ROLES = frozenset(("choices", "choice_columns", "distractors"))
_SURELY_CHOICES = frozenset(map(fold, ALIASES["choices"])) - {"candidates"}
_TEXT_KEYS = ("text", "choices", "value", "content", "option", "answer")
_LABEL_KEYS = ("label", "key", "letter")
_OWN_LABEL = re.compile(r"\s*\(?([A-Za-z])\s?[.):、．）]\s*")
_LABEL_IN_TEXT = re.compile(r"(?:^|[\s,;|])\s*\(?([A-Za-z])\s?[.):]\s*")
_NUMBER = re.compile(r"[-+]?[\d.,/]+(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Choices:
    columns: tuple[str, ...]  # one for all, or one for each
    texts: list[str]
    labels: list[str] | None = None  # the file's own, which its answer may use
    correct: int | None = None  # if the choices themselves say
    are_text: bool = True  # false if the file has them as numbers


def choices_of(view: RowView, answer: object) -> Choices | None:
    found = None
    is_mapped = "choices" in view.mapped
    if listed := [c for c in view.filled("choices") if is_mapped or _holds_choices(*c, answer)]:
        found = _in_one_column(*listed[0])
        scores = structured(view.get("choice_scores"))
        is_scored = isinstance(scores, list) and all(score in (0, 1) for score in scores)
        if found and is_scored and found.correct is None and len(scores) == len(found.texts):
            found = _scored(found.columns[0], found.texts, scores)
    elif "choice_columns" in view.roles:
        found = _in_several_columns(view, answer)
    elif (wrong := _distractors(view)) and isinstance(answer, str | int | float):
        lists = (value if isinstance(value, list) else [value] for value in _parsed(wrong))
        items = [answer, *(item for each in lists for item in each)]
        found = _shuffled(replace(_listed(wrong[0][0], items), correct=0))
    if found and len(found.texts) > len(ascii_uppercase):
        raise ColumnError(found.columns[0], "has more choices than letters", str(len(found.texts)))
    return found


def _holds_choices(name: str, value: object, answer: object) -> bool:
    """`multiple_choice` may also be a flag, `candidates` other models' replies, and
    `alternatives` other spellings of the answer."""
    if fold(name) in _SURELY_CHOICES:
        return True
    listed = structured(value)
    listed = _split(listed) if isinstance(listed, str) else listed
    if not isinstance(listed, list | dict) or len(listed) < 2:
        return False
    is_key = type(answer) is int or (len(str(answer)) == 1 and str(answer).isalpha())
    if fold(name) == "alternatives":
        return is_key and str(answer) not in (listed if isinstance(listed, list) else ())
    return not fold(name).startswith("candidate") or is_key or answer in list(listed)


def _distractors(view: RowView) -> list[tuple[str, object]]:
    """Beside a plain `answer`, wrong answers are kept for rewards, and not to choose from."""
    has_pair = "correctanswer" in map(fold, view.roles.get("answer", ()))
    wrong = view.filled("distractors")
    return [(name, value) for name, value in wrong if has_pair or "distractor" in fold(name)]


def _parsed(columns: list[tuple[str, object]]) -> list[object]:
    return [structured(value) if fold(name).endswith("s") else value for name, value in columns]


def _in_one_column(name: str, written: object) -> Choices | None:
    value = structured(written)
    if isinstance(value, str):
        value = _split(value)
    if isinstance(value, dict):
        return _in_object(name, {key: item for key, item in value.items() if item is not None})
    # NumPy prints a list without commas, which Python would read as one string.
    if not isinstance(value, list) or (isinstance(written, str) and len(value) == 1):
        detail = f'{brief(written)}. Write it as ["one", "other"]'
        raise ColumnError(name, "is not a list of choices", detail)
    if all(isinstance(item, dict) for item in value):
        texts, labels = (
            [_first(item, keys) for item in value] for keys in (_TEXT_KEYS, _LABEL_KEYS)
        )
        if marks := correct_flags(value):
            return _scored(name, texts, marks)
        return _listed(name, texts, None if None in labels else labels)
    return _listed(name, value)


def _split(text: str) -> dict[str, str] | str:
    """Read `A) one, B) other` as an object. Other text is returned as it is."""
    marks: list[re.Match[str]] = []
    for mark in _LABEL_IN_TEXT.finditer(text):
        if mark[1].upper() == ascii_uppercase[len(marks) : len(marks) + 1]:
            marks.append(mark)
    if len(marks) < 2 or text[: marks[0].start()].strip():
        return text
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return {m[1]: text[m.end() : end].strip(" ,;|") for m, end in zip(marks, ends, strict=True)}


def _in_object(name: str, value: dict[str, Any]) -> Choices | None:
    if isinstance(texts := _first(value, _TEXT_KEYS), list):
        if "labels" in value:  # TruthfulQA
            return _scored(name, texts, value["labels"])
        return _listed(name, texts, _first(value, _LABEL_KEYS)) if texts else None
    if fold(name) in ("targetscores", "mc1targets"):  # BIG-bench
        return _scored(name, list(value), list(value.values()))
    if not all(len(fold(key)) == 1 or key.isdecimal() for key in value):
        raise ColumnError(name, "is not a list of choices", brief(value))
    return _listed(name, list(value.values()), [fold(key) for key in value])


def _scored(name: str, texts: list[Any], scores: object) -> Choices:
    if not isinstance(scores, list) or len(scores) != len(texts) or scores.count(1) != 1:
        raise ColumnError(name, "does not mark exactly one choice as right", brief(scores))
    return _shuffled(replace(_listed(name, texts), correct=scores.index(1)))


def _in_several_columns(view: RowView, answer: object) -> Choices | None:
    names = list(view.roles["choice_columns"])
    while names and is_empty(view.fields.get(names[-1])):  # this question has fewer
        names.pop()
    # pandas reads the choice "None" as a missing value, and the later ones must keep their letters.
    values = ["" if view.fields.get(name) is None else view.fields[name] for name in names]
    if len(names) < 2 or not _are_choices(names, values, answer, "choices" in view.mapped):
        return None
    return replace(_listed(names[0], values), columns=tuple(names))


def _are_choices(names: list[str], values: list[Any], answer: object, is_mapped: bool) -> bool:
    """`a` and `b` may as well be a sum's operands, and `answer_1` or `sol1` someone's answer."""
    said, first = str(answer).strip(), fold(names[0])
    if is_mapped or first.startswith(("opt", "choice", "ending", "mc", "opa")):
        return True
    if fold(said) in ascii_uppercase[: len(names)].lower() and len(fold(said)) == 1:
        return True
    texts = [str(value).strip() for value in values]
    if not all(isinstance(value, str | int | float) for value in values):
        return False
    if first in ("a0", "a1") and all(map(_NUMBER.fullmatch, texts)):  # a sequence's terms
        return False
    if len(first) > 1:
        is_index = said.isdecimal() and int(said[:9]) <= len(names)
        return is_index and first != "op1" and len(set(texts)) > 1
    if not all(map(_NUMBER.fullmatch, texts)):
        return True
    return names[0].isupper() and len(names) > (2 if said in texts else 3)


def _listed(name: str, items: list[Any], labels: object = None) -> Choices:
    if not all(isinstance(item, str | int | float) for item in items):
        raise ColumnError(name, "holds a choice that is not text", brief(items))
    if labels is not None and (not isinstance(labels, list) or len(labels) != len(items)):
        raise ColumnError(name, "does not have one label for each choice", brief(labels))
    texts = [str(item).strip() for item in items]
    marks = [mark for text in texts if (mark := _OWN_LABEL.match(text))]
    if "".join(mark[1].upper() for mark in marks) == ascii_uppercase[: len(texts)]:
        texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=False)]
    labels = labels and [str(label).strip() for label in labels]
    return Choices((name,), texts, labels, are_text=all(isinstance(item, str) for item in items))


def _shuffled(choices: Choices) -> Choices:
    """Such files list the right choice first. The order depends on the choices alone."""
    order = list(range(len(choices.texts)))
    random.Random(derive_seed("choices", choices.texts)).shuffle(order)
    texts = [choices.texts[index] for index in order]
    return replace(choices, texts=texts, correct=order.index(choices.correct or 0))


def _first(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)
