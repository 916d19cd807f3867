"""Which choice an answer names. A number may count from 0, count from 1 or be the choice itself.

One row seldom shows which, but a file does: an answer of 0 rules out counting from 1, an answer
that equals the number of choices rules out counting from 0, and so on.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any, Literal

from rollbook_core.data.rows import BadRowError, Rows, brief, fold
from rollbook_core.data.schemas.choices import Choices, choices_of
from rollbook_core.data.schemas.record import ColumnMap, Record

Reading = Literal["from_0", "from_1", "text"]
Layout = tuple[str, str, bool]  # only rows of one layout are taken to count alike
_READINGS: frozenset[Reading] = frozenset(("from_0", "from_1", "text"))
_WHOLE = re.compile(r"(-?\d{1,9})(?:\.0+)?")
_LETTER = re.compile(r"(?:(?:option|choice)[ _]?)?\(?([a-z])[.)]?", re.IGNORECASE)


@dataclass(frozen=True)
class Key:
    """The column that says which choice is right, and its value."""

    column: str
    value: Any


@dataclass
class Numbering:
    """How one file's numbers are read. It is looked through only if a row needs that."""

    given: Reading | None = None
    mapping: ColumnMap = ()
    # The file's rows, and then those of files that are likely to count in the same way.
    witnesses: tuple[Callable[[], Rows], ...] = ()
    _possible: dict[Layout, frozenset[Reading]] = field(default_factory=dict)

    def place(self, key: Key, choices: Choices, shown: str = "") -> tuple[int | None, str]:
        """Return the place of the choice that a label or an index names, and how it was read.

        `shown` is the first choice's label, if the prompt lists the choices already.
        """
        if (place := _labelled(key.value, choices)) is not None:
            return place, ""
        places = _places(key.value, choices)
        allowed = frozenset([self.given]) if self.given else self._surveyed(key, choices)
        if not (readings := allowed.intersection(places)):
            raise _none_of(key, choices, allowed)
        reading = min(readings) if len(readings) == 1 else _customary(key, choices, readings, shown)
        if reading is None and len({places[each] for each in readings}) > 1:
            detail = (
                f"`{key.column}` is {brief(key.value)}. Write it as a letter, or set "
                f"data.choice_answers to {' or '.join(sorted(readings))}"
            )
            raise BadRowError("the answer could name more than one choice", detail)
        if reading is None or reading == "text":
            return None, ""
        return places[reading], f" counted from {reading[-1]}"

    def _surveyed(self, key: Key, choices: Choices) -> frozenset[Reading]:
        layout = _layout(key, choices)
        if layout not in self._possible:
            possible = _READINGS
            for witness in self.witnesses:
                if len(possible) > 1:
                    possible = self._narrowed(possible, witness(), layout)
            self._possible[layout] = possible
        return self._possible[layout]

    def _narrowed(
        self, possible: frozenset[Reading], rows: Rows, layout: Layout
    ) -> frozenset[Reading]:
        for _, row in rows:
            if isinstance(row, BadRowError):
                continue
            with suppress(BadRowError):  # it is reported when its turn comes
                record = Record(row, self.mapping)
                value = record.fields.get(layout[0])
                choices = choices_of(record, value)
                is_alike = choices and _layout(Key(layout[0], value), choices) == layout
                if choices and is_alike and _labelled(value, choices) is None:
                    possible = possible.intersection(_places(value, choices)) or possible
            if len(possible) == 1:
                break
        return possible


def _layout(key: Key, choices: Choices) -> Layout:
    return key.column, choices.columns[0], isinstance(key.value, str)


def _none_of(key: Key, choices: Choices, allowed: frozenset[Reading] = _READINGS) -> BadRowError:
    read = "" if allowed == _READINGS else f", read as {' or '.join(sorted(allowed))}"
    return BadRowError(
        "the answer is not one of the choices",
        f"`{key.column}` is {brief(key.value)}{read}, and there are {len(choices.texts)} in "
        f"`{choices.columns[0]}`. If those are no choices, set data.columns.choices to null",
    )


def key_among(keys: Iterable[Key], choices: Choices) -> Key | None:
    """Return the key that is a label, which has one meaning, or else the one that is a number."""
    keys = [key for key in keys if not isinstance(key.value, bool)]
    labelled = (key for key in keys if _labelled(key.value, choices) is not None)
    numbered = [key for key in keys if _whole(key.value) is not None]
    numbered.sort(key=lambda key: not fold(key.column).endswith(("idx", "index")))
    found = next(labelled, numbered[0] if numbered else None)
    if found is None and keys and _is_stray(keys[0].value, choices):
        raise _none_of(keys[0], choices)
    return found


def _is_stray(value: Any, choices: Choices) -> bool:
    """A letter beyond the last choice, or several indices."""
    if isinstance(value, list):
        return bool(value) and all(type(item) is int for item in value) and choices.are_text
    return str(value) in list(ascii_uppercase) and value not in choices.texts


def _labelled(value: Any, choices: Choices) -> int | None:
    said = str(_only(value)).strip()
    for names in (choices.labels, choices.columns if len(choices.columns) > 1 else None):
        folded = [name.casefold() for name in names or ()]
        if said.casefold() in folded:
            return folded.index(said.casefold())
    # Among blood groups or variables, a letter may be the choice's text.
    is_text = said in choices.texts and not said.isupper()
    if (letter := _LETTER.fullmatch(said)) and said.isascii() and not is_text:
        place = ascii_uppercase.index(letter[1].upper())
        return place if place < len(choices.texts) else None
    return None


def _places(value: Any, choices: Choices) -> dict[Reading, int]:
    """Return the place that an answer names under each reading that fits it."""
    places: dict[Reading, int] = {}
    number = _whole(value)
    for place, text in enumerate(choices.texts):
        if text == str(_only(value)).strip() or (number is not None and _whole(text) == number):
            places.setdefault("text", place)
        if number == place:
            places["from_0"] = place
        if number == place + 1:
            places["from_1"] = place
    return places


def _customary(
    key: Key, choices: Choices, readings: frozenset[Reading], shown: str
) -> Reading | None:
    """Where the file leaves it open, go by what every well-known set of its layout does."""
    column, first = fold(key.column), fold(choices.columns[0])
    is_index = column.endswith(("idx", "index", "label")) or (
        choices.are_text and not isinstance(_only(key.value), str)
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


def _whole(value: Any) -> int | None:
    found = _WHOLE.fullmatch(str(_only(value)).strip())
    return int(found[1]) if found else None


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
