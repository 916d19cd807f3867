"""A row seen by role: finding the prompt, the answer and the rest under their many names."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import count, takewhile
from string import ascii_lowercase
from typing import Any, NamedTuple

from rollbook_core.data.names import ALIASES, PATTERNS, SPELLINGS
from rollbook_core.data.rows import BadRowError, Fields, fold
from rollbook_core.data.schemas.values import structured, truth
from rollbook_core.errors import did_you_mean

ColumnMap = tuple[tuple[str, str | tuple[str, ...] | None], ...]

# Mapping a part turns off the other ways of finding it.
_DISABLED_BY_MAPPING = {
    "prompt": ("messages", "sentence", "sentences", "stem", "request"),
    "answer": (
        *("terse_answer", "loose_answer", "answer_aliases", "completion", "label"),
        *("reward_model", "choice_key", "choice_scores", "pointers"),
    ),
    "context": ("loose_context", "subject_matter", "starter_code", "hint"),
    "choices": ("choice_columns", "distractors", "pointers"),
    "images": ("files",),
}
_CHOICE_PREFIXES: tuple[str, ...] = ("option", "choice", "opt", "op", "ending", "sol")
_CHOICE_PREFIXES += ("mcanswer", "answer", "ans", "a")
_DISTRACTOR = re.compile(r"(?:distractor|incorrectanswer|wronganswer)(?:s|\d+)")
_LETTER_OR_INDEX = re.compile(r"[A-Z]|-1|\d")
_FILE_WORD = re.compile(
    r"image|img|picture|photo|figure|diagram|chart|screenshot|video|filename"
    r"|^(?:pic|fig|file|filepath|path|url|media|jpe?g|png|webp)s?\d*$"
)


class RowView:
    """Schemas `take` what they use. What is left in `fields` becomes the task's columns."""

    __slots__ = ("fields", "mapped", "roles")

    def __init__(self, row: Fields, mapping: ColumnMap) -> None:
        names, self.roles, nested, self.mapped = _assign_roles(tuple(row), mapping)
        self.fields = dict(zip(names, row.values(), strict=True)) if names else row
        for path, column in nested:
            self.fields[path] = _descend(self.fields[column], path)
        if "pointers" in self.roles and self._answers_are_choices():
            others = [name for name in self.roles["answer"] if name != "answers"]
            self.roles = self.roles | {"choices": ["answers"], "answer": others}

    def _answers_are_choices(self) -> bool:
        """In ReClor and in quizzes, `answers` are the choices, and another column picks one."""
        listed = structured(self.fields["answers"])
        if not isinstance(listed, list) or not all(isinstance(text, str) for text in listed):
            return isinstance(listed, list) and correct_flags(listed) is not None
        for name, value in self.filled("pointers"):
            is_key = _LETTER_OR_INDEX.fullmatch(str(value)) and str(value) not in listed
            # Beside two accepted answers, a `label` is more likely to be a class.
            min_choices = 3 if name == "label" else 2
            if (is_key or fold(name) == "correctanswer") and len(listed) >= min_choices:
                return True
        return False

    def name(self, role: str) -> str | None:
        """Return the first column of a role that is not empty. 0 and false are not empty."""
        for name in self.roles.get(role, ()):
            value = self.fields.get(name)
            if value is not None and (not isinstance(value, str) or value.strip()):
                return name
        return None

    def filled(self, role: str) -> list[tuple[str, Any]]:
        """Return each column of a role that holds something, with its value."""
        pairs = ((name, self.fields.get(name)) for name in self.roles.get(role, ()))
        return [(name, value) for name, value in pairs if not is_empty(value)]

    def get(self, role: str) -> Any:
        name = self.name(role) if role in self.roles else None
        return None if name is None else self.fields[name]

    def take(self, role: str) -> Any:
        if role not in self.roles:
            return None
        name = self.name(role)
        value = self.fields.pop(name or next(iter(self.roles[role]), ""), None)
        return None if name is None else value


def correct_flags(items: list[Any]) -> list[bool] | None:
    """Return which choices are right, if each is an object that says so."""
    for key in ("correct", "is_correct", "isCorrect"):
        if len(items) > 1 and all(isinstance(item, dict) and key in item for item in items):
            return [bool(truth(item[key])) for item in items]
    return None


def mapped_columns(mapping: ColumnMap) -> list[str]:
    return [name for _, listed in mapping for name in _listed(listed)]


def _listed(columns: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else columns or ()


def is_empty(value: object) -> bool:
    """A table writes an empty list as text, and Parquet a missing object as one of nulls."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, dict):
        return all(item is None for item in value.values())
    return value is None or value == []


class _ColumnRoles(NamedTuple):
    names: list[str] | None  # the columns in their usual spellings; None if they have them already
    roles: dict[str, list[str]]  # each role's columns, best first
    nested: list[tuple[str, str]]  # each dotted path, with the column that holds it
    mapped: frozenset[str]  # the roles that the user mapped


@lru_cache(maxsize=256)  # rows of one file mostly share their keys
def _assign_roles(keys: tuple[str, ...], mapping: ColumnMap) -> _ColumnRoles:
    names = _respell(keys)
    roles, nested = _mapped_roles(keys, names, mapping)
    mapped = {role for role, _ in mapping} | roles.keys()
    disabled = mapped.union(*(_DISABLED_BY_MAPPING.get(role, ()) for role in mapped))
    taken = {column for columns in roles.values() for column in columns}
    if {"a", "b"} <= {fold(name) for name in names}:
        disabled.add("terse_answer")  # the first of several options
    for role, present in _detected_roles([name for name in names if name not in taken]).items():
        if present and role not in disabled:
            roles[role] = present
    return _ColumnRoles(None if names == list(keys) else names, roles, nested, frozenset(mapped))


def _mapped_roles(
    keys: tuple[str, ...], names: list[str], mapping: ColumnMap
) -> tuple[dict[str, list[str]], list[tuple[str, str]]]:
    roles: dict[str, list[str]] = {}
    nested = []
    for role, listed in mapping:
        for wanted in _listed(listed):
            column = _find(wanted, keys, names)
            if column is None and role == "metadata":
                continue  # it may be meant for another file
            if column is None:
                parent = _find(wanted.partition(".")[0], keys, names) if "." in wanted else None
                if parent is None:
                    found = f"`{wanted}`, among {', '.join(keys)[:200]}."
                    problem = f"the column named in data.columns.{role} is missing"
                    raise BadRowError(problem, found + did_you_mean(wanted, keys))
                nested.append((column := wanted, parent))
            roles.setdefault(role, []).append(column)
    if len(roles.get("prompt", ())) > 1:  # the last asks, and the others lead up to it
        roles["context"] = [*roles.get("context", ()), *roles["prompt"][:-1]]
        roles["prompt"] = roles["prompt"][-1:]
    if len(roles.get("choices", ())) > 1:
        roles["choice_columns"] = roles.pop("choices")
    return roles, nested


def _detected_roles(names: list[str]) -> dict[str, list[str]]:
    by_fold = {fold(name): name for name in reversed(names)}
    found = {
        role: [
            alias if alias in names else by_fold[fold(alias)]
            for alias in aliases
            if fold(alias) in by_fold
        ]
        for role, aliases in ALIASES.items()
    }
    for role, pattern in PATTERNS.items():
        found[role] += [n for n in names if pattern.fullmatch(fold(n)) and n not in found[role]]
    if found["timestamp"]:  # a video's sentence, which a prompt beside it asks about already
        found["loose_context"] = [name for name in found["loose_context"] if name != "sentence"]
    usual = {*found["images"], *found["videos"]}
    found["files"] = [n for n in names if _FILE_WORD.search(fold(n)) and n not in usual]
    found["distractors"] = [name for name in names if _DISTRACTOR.fullmatch(fold(name))]
    found["choice_columns"] = _choice_columns(by_fold)
    if "answers" in names and not found["choices"]:
        keys = (*found["choice_key"], *found["answer"], *found["label"])
        found["pointers"] = list(keys)
    return found


def _choice_columns(by_fold: dict[str, str]) -> list[str]:
    """Return a series such as `A`, `B`, `C` or `option_1`, `option_2`."""
    for prefix in (*_CHOICE_PREFIXES, ""):
        for suffixes in (ascii_lowercase, count(0), count(1)) if prefix else (ascii_lowercase,):
            series = list(takewhile(by_fold.__contains__, (f"{prefix}{s}" for s in suffixes)))
            if len(series) > 1:
                return [by_fold[name] for name in series]
    return []


def _respell(keys: tuple[str, ...]) -> list[str]:
    """Give known columns their usual spelling. Of two that would clash, the exact one keeps it."""
    names: list[str] = []
    for key in keys:
        usual = SPELLINGS.get(fold(key), key)
        is_option = usual == "a" and any(fold(other) == "b" for other in keys)
        names.append(key if is_option or usual in keys or usual in names else usual)
    return names


def _find(wanted: str, keys: tuple[str, ...], names: list[str]) -> str | None:
    if wanted in keys:
        return names[keys.index(wanted)]
    alike = (name for key, name in zip(keys, names, strict=True) if fold(key) == fold(wanted))
    return next(alike, None)


def _descend(value: object, path: str) -> Any:
    for step in path.split(".")[1:]:
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            raise BadRowError("a column named in data.columns is missing", f"`{path}`")
    return value
