"""A row seen by role: finding the prompt, the answer and the rest under their many names."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rollbook_core.errors import did_you_mean
from rollbook_core.tasks.names import ALIASES, SPELLINGS
from rollbook_core.tasks.rows import BadRowError, Fields, fold

ColumnMap = tuple[tuple[str, str | None], ...]


class Record:
    """Layouts `take` what they use. What is left in `fields` becomes the task's columns."""

    __slots__ = ("fields", "roles")

    def __init__(self, row: Fields, mapping: ColumnMap) -> None:
        names, self.roles, nested = _plan(tuple(row), mapping)
        self.fields = dict(zip(names, row.values(), strict=True)) if names else row
        for path, column in nested:
            self.fields[path] = _descend(self.fields[column], path)

    def name(self, role: str) -> str | None:
        """Return the first column of a role that is not empty. 0 and false are not empty."""
        for name in self.roles.get(role, ()):
            value = self.fields.get(name)
            if value is not None and (not isinstance(value, str) or value.strip()):
                return name
        return None

    def get(self, role: str) -> Any:
        name = self.name(role) if role in self.roles else None
        return None if name is None else self.fields[name]

    def take(self, role: str) -> Any:
        if role not in self.roles:
            return None
        name = self.name(role)
        value = self.fields.pop(name or self.roles[role][0], None)
        return None if name is None else value


@lru_cache(maxsize=256)
def _plan(
    keys: tuple[str, ...], mapping: ColumnMap
) -> tuple[list[str] | None, dict[str, list[str]], list[tuple[str, str]]]:
    """Return the columns' new names (None if unchanged), each role's columns, and dotted paths.

    Rows of one file mostly share their keys, so this runs once a file.
    """
    names = _respell(keys)
    roles: dict[str, list[str]] = {}
    nested = []
    for role, wanted in mapping:
        if wanted is None:
            continue
        if (column := _find(wanted, keys, names)) is None:
            parent = _find(wanted.partition(".")[0], keys, names) if "." in wanted else None
            if parent is None:
                found = f"`{wanted}`, among {', '.join(keys)[:200]}.{did_you_mean(wanted, keys)}"
                raise BadRowError(f"the column named in data.columns.{role} is missing", found)
            nested.append((column := wanted, parent))
        roles[role] = [column]
    taken = {columns[0] for columns in roles.values()}
    if {"a", "b"} <= {fold(name) for name in names}:
        taken.add("a")  # the first of several options, not the answer
    settled = {role for role, _ in mapping}
    if "prompt" in settled:
        settled |= {"messages", "sentence", "sentences"}
    if "answer" in settled:
        settled |= {"completion", "label", "reward_model"}
    for role, aliases in ALIASES.items():
        present = [name for name in aliases if name in names and name not in taken]
        if present and role not in settled:
            roles[role] = present
    return (None if names == list(keys) else names), roles, nested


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


def _descend(value: Any, path: str) -> Any:
    for step in path.split(".")[1:]:
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            raise BadRowError("a column named in data.columns is missing", f"`{path}`")
    return value
