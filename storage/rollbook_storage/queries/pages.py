"""Keyset paging: a page goes on after the last key of the one before, however deep it lies."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_storage.db.columns import ColumnType, Expression, Id, Query, Text

RowDict = dict[str, Any]  # a row of a view or a query, by column name
Key = tuple[int | str, ...]  # the values that a row is sorted by


@dataclass(frozen=True)
class Paging:
    limit: int
    newest_first: bool = True
    after: Key | None = None

    def beyond(self, columns: Sequence[Expression], key: Key) -> ColumnElement[bool]:
        """Match what comes after a key, which may give only the first of the columns."""
        later = operator.lt if self.newest_first else operator.gt
        values = [sa.literal(each, Text if isinstance(each, str) else Id) for each in key]
        return later(sa.tuple_(*columns[: len(key)]), sa.tuple_(*values))

    def in_order(self, query: Query, *columns: Expression) -> Query:
        return query.order_by(*(each.desc() if self.newest_first else each for each in columns))


@dataclass(frozen=True)
class Page:
    rows: list[RowDict]
    next: Key | None  # None on the last page


def view(name: str, **kinds: ColumnType) -> sa.TableClause:
    """Name a public view, and the columns that conditions use."""
    return sa.table(name, *(sa.column(key, kind) for key, kind in ({"run": Text} | kinds).items()))


def everything(source: sa.TableClause) -> Query:
    return sa.select(sa.literal_column(f"{source.name}.*")).select_from(source)


def fetch_dicts(db: Connection, query: Query) -> list[RowDict]:
    return [dict(row) for row in db.execute(query).mappings()]


def matching(*pairs: tuple[Expression, object]) -> list[ColumnElement[bool]]:
    """Return a condition for each column whose wanted value is given."""
    return [column == value for column, value in pairs if value is not None]


def within(column: Expression, low: float | None, high: float | None) -> list[ColumnElement[bool]]:
    bounds = ((operator.ge, low), (operator.le, high))
    return [compare(column, bound) for compare, bound in bounds if bound is not None]


def page_by(db: Connection, query: Query, key: sa.ColumnClause[Any], paging: Paging) -> Page:
    """Return a page of a query in which one column is unique."""
    if paging.after:
        query = query.where(paging.beyond([key], paging.after[:1]))
    rows = fetch_dicts(db, paging.in_order(query, key).limit(paging.limit + 1))
    has_more = len(rows) > paging.limit
    return Page(rows[: paging.limit], (rows[-2][key.name],) if has_more else None)
