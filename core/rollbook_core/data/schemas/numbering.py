"""Which choice an answer names. A number may count from 0, count from 1 or be the choice itself.

One row seldom shows which, but a file does: an answer of 0 rules out counting from 1, an answer
that equals the number of choices rules out counting from 0, and so on.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Literal

from rollbook_core.data.rows import BadRowError, Rows, brief, fold
from rollbook_core.data.schemas.choices import Choices, choices_of
from rollbook_core.data.schemas.row_view import ColumnMap, RowView

Reading = Literal["from_0", "from_1", "text"]
# The answer's column, the choices' column, and whether the answer is text. Only rows that share
# all three are taken to count alike.
_RowSchema = tuple[str, str, bool]
_READINGS: frozenset[Reading] = frozenset(("from_0", "from_1", "text"))
_INTEGER = re.compile(r"(-?\d{1,9})(?:\.0+)?")
_LETTER = re.compile(r"(?:(?:option|choice)[ _]?)?\(?([a-z])[.)]?", re.IGNORECASE)


@dataclass(frozen=True)
class AnswerKey:
    """The column that says which choice is right, and its value."""

    column: str
    value: object


@dataclass
class Numbering:
    """How one file's numbers are read. It is looked through only if a row needs that."""

    given: Reading | None = None
    mapping: ColumnMap = ()
    # The file's rows, and then those of files that are likely to count in the same way.
    row_sources: tuple[Callable[[], Rows], ...] = ()
    _possible: dict[_RowSchema, frozenset[Reading]] = field(default_factory=dict)

    def index_of(self, key: AnswerKey, choices: Choices, shown: str = "") -> tuple[int | None, str]:
        """Return the index of the choice that a label or a number names, and how it was read.

        `shown` is the first choice's label, if the prompt lists the choices already.
        """
        if (index := _index_of_label(key.value, choices)) is not None:
            return index, ""
        indices = _indices(key.value, choices)
        allowed = frozenset([self.given]) if self.given else self._possible_readings(key, choices)
        if not (readings := allowed.intersection(indices)):
            raise _not_a_choice(key, choices, allowed)
        reading: Reading | None
        if len(readings) == 1:
            (reading,) = readings
        else:
            reading = _conventional_reading(key, choices, readings, shown)
        if reading is None and len({indices[each] for each in readings}) > 1:
            detail = (
                f"`{key.column}` is {brief(key.value)}. Write it as a letter, or set "
                f"data.choice_answers to {' or '.join(sorted(readings))}"
            )
            raise BadRowError("the answer could name more than one choice", detail)
        if reading is None or reading == "text":
            return None, ""
        return indices[reading], f" counted from {reading[-1]}"

    def _possible_readings(self, key: AnswerKey, choices: Choices) -> frozenset[Reading]:
        schema = _row_schema(key, choices)
        if schema not in self._possible:
            possible = _READINGS
            for open_rows in self.row_sources:
                if len(possible) > 1:
                    possible = self._narrowed(possible, open_rows(), schema)
            self._possible[schema] = possible
        return self._possible[schema]

    def _narrowed(
        self, possible: frozenset[Reading], rows: Rows, schema: _RowSchema
    ) -> frozenset[Reading]:
        for _, row in rows:
            if isinstance(row, BadRowError):
                continue
            with suppress(BadRowError):  # it is reported when its turn comes
                view = RowView(row, self.mapping)
                value = view.fields.get(schema[0])
                choices = choices_of(view, value)
                is_alike = choices and _row_schema(AnswerKey(schema[0], value), choices) == schema
                if choices and is_alike and _index_of_label(value, choices) is None:
                    possible = possible.intersection(_indices(value, choices)) or possible
            if len(possible) == 1:
                break
        return possible


def _row_schema(key: AnswerKey, choices: Choices) -> _RowSchema:
    return key.column, choices.columns[0], isinstance(key.value, str)


def _not_a_choice(
    key: AnswerKey, choices: Choices, allowed: frozenset[Reading] = _READINGS
) -> BadRowError:
    read = "" if allowed == _READINGS else f", read as {' or '.join(sorted(allowed))}"
    return BadRowError(
        "the answer is not one of the choices",
        f"`{key.column}` is {brief(key.value)}{read}, and there are {len(choices.texts)} in "
        f"`{choices.columns[0]}`. If those are no choices, set data.columns.choices to null",
    )


def key_among(keys: Iterable[AnswerKey], choices: Choices) -> AnswerKey | None:
    """Return the key that is a label, which has one meaning, or else the one that is a number."""
    keys = [key for key in keys if not isinstance(key.value, bool)]
    labelled = (key for key in keys if _index_of_label(key.value, choices) is not None)
    numbered = [key for key in keys if _as_int(key.value) is not None]
    numbered.sort(key=lambda key: not fold(key.column).endswith(("idx", "index")))
    found = next(labelled, numbered[0] if numbered else None)
    if found is None and keys and _is_stray(keys[0].value, choices):
        raise _not_a_choice(keys[0], choices)
    return found


def _is_stray(value: object, choices: Choices) -> bool:
    """A letter beyond the last choice, or several indices."""
    if isinstance(value, list):
        return bool(value) and all(type(item) is int for item in value) and choices.are_text
    return str(value) in list(ascii_uppercase) and value not in choices.texts


def _index_of_label(value: object, choices: Choices) -> int | None:
    said = str(_unwrapped(value)).strip()
    for names in (choices.labels, choices.columns if len(choices.columns) > 1 else None):
        folded = [name.casefold() for name in names or ()]
        if said.casefold() in folded:
            return folded.index(said.casefold())
    # Among blood groups or variables, a letter may be the choice's text.
    is_text = said in choices.texts and not said.isupper()
    if (letter := _LETTER.fullmatch(said)) and said.isascii() and not is_text:
        index = ascii_uppercase.index(letter[1].upper())
        return index if index < len(choices.texts) else None
    return None


def _indices(value: object, choices: Choices) -> dict[Reading, int]:
    """Return the index that an answer names under each reading that fits it."""
    indices: dict[Reading, int] = {}
    number = _as_int(value)
    for index, text in enumerate(choices.texts):
        if text == str(_unwrapped(value)).strip() or (
            number is not None and _as_int(text) == number
        ):
            indices.setdefault("text", index)
        if number == index:
            indices["from_0"] = index
        if number == index + 1:
            indices["from_1"] = index
    return indices


def _conventional_reading(
    key: AnswerKey, choices: Choices, readings: frozenset[Reading], shown: str
) -> Reading | None:
    """Where the file leaves it open, go by what every well-known set of its schema does."""
    column, first = fold(key.column), fold(choices.columns[0])
    is_index = column.endswith(("idx", "index", "label")) or (
        choices.are_text and not isinstance(_unwrapped(key.value), str)
    )
    usual: Reading | None = None
    if shown in ("0", "1"):
        usual = "from_0" if shown == "0" else "from_1"
    elif "text" in readings and not is_index:
        usual = None
    elif len(choices.columns) == 1:  # a list's index
        usual = None if column.endswith(("num", "number")) else "from_0"
    elif first.endswith("0") or (column == "label" and first in ("sol1", "choice1")):
        usual = "from_0"  # SWAG; PIQA and COPA
    elif first.endswith("1") and not column.endswith(("idx", "index", "label")):
        usual = "from_1"  # WinoGrande's answer is the number in a column's name
    return usual if usual in readings else None


def _as_int(value: object) -> int | None:
    found = _INTEGER.fullmatch(str(_unwrapped(value)).strip())
    return int(found[1]) if found else None


def _unwrapped(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
