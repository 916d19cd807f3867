"""The list of runs, which may lie in many folders."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from rollbook.api import presenting, records
from rollbook.api.paging import ListQuery, Words, answer
from rollbook.api.routes import CurrentCatalog
from rollbook.catalog import Entry, Unreadable
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queries import history
from rollbook_storage.queries.pages import Key, Page, RowDict
from rollbook_storage.queries.text import Phrase

router = APIRouter(tags=["records"])


class RunQuery(ListQuery):
    status: Words | None = None
    name: Words | None = Field(None, description="Part of the name.")


class ListedRun(records.RunSummary):
    run: str = Field(description="What the run's routes take: its name, or `FOLDER:NAME`.")
    folder: str | None = Field(description="Its folder's name, if a folder of runs is served.")
    parent: str | None
    parent_step: int | None
    parent_run: str | None = Field(description="The parent's `run`, if it is served too.")


class RunPage(records.Page[ListedRun]):
    unreadable: list[Unreadable] = Field(description="Folders whose store cannot be read.")


@router.get("/v1/runs", response_model=RunPage)
def list_runs(catalog: CurrentCatalog, query: Annotated[RunQuery, Query()]) -> JsonObject:
    paging = query.paging(int, int, str)
    entries, unreadable = catalog.entries()
    everything, entries = entries, sorted(entries, key=_place, reverse=paging.newest_first)
    if after := paging.after:
        is_older = paging.newest_first
        entries = [e for e in entries if _place(e) != after and (_place(e) < after) == is_older]
    if query.name:
        wanted = Phrase(query.name).regex
        entries = [each for each in entries if wanted.search(each.key)]
    found = []
    for entry in entries:
        with catalog.reading(entry.folder, unreadable):
            row = presenting.run(history.one_run(entry.run))
            if query.status in (None, row["status"]):
                stored = entry.run.row()
                row |= {"run": entry.key, "folder": entry.folder}
                row |= {"parent": stored.parent, "parent_step": stored.parent_step}
                found.append((entry, row | {"parent_run": _parent(entry, row, everything)}))
        if len(found) > paging.limit:
            break
    last = _place(found[-2][0]) if len(found) > paging.limit else None
    page = Page([row for _, row in found[: paging.limit]], last)
    return answer(page) | {"unreadable": unreadable}


def _parent(branch: Entry, row: RowDict, entries: list[Entry]) -> str | None:
    """As `open_other_run` finds it: in the same store, or else in the folder that is named."""
    namesakes = [each for each in entries if each.run.name == row["parent"]]
    written = row["config"].get("run", {}).get("parent") or ""  # a name, a path or `PATH:NAME`
    named = Path(written.removesuffix(f":{row['parent']}")).name
    keys = (e.key for folder in (branch.folder, named) for e in namesakes if e.folder == folder)
    return next((key for key in keys if key != branch.key), None)


def _place(entry: Entry) -> Key:
    return round(entry.created_at * 1e6), entry.run.id, entry.folder or ""
