"""Finding each run's blobs, where one database holds runs that keep them in different places."""

import copy

from rollbook.other_runs import locate_blobs
from rollbook_core.errors import ConfigError, StoreError
from rollbook_storage.store import Run


def with_own_blobs(run: Run) -> Run:
    """Return the run as it is reached on a store of its own, which shares only the database.

    The store's `blob_url` stands in for a recorded bucket, which was stored without its secret.
    """
    row, given = run.row(), run.store.settings.blob_url
    recorded = row.config.get("store", {}).get("blob_url")
    if given and (not row.config or "://" in (recorded or "")):
        return run
    store = copy.copy(run.store)
    vars(store).pop("backend", None)
    own = Run(store, run.id, run.name, row.blob_prefix)
    try:
        locate_blobs(own, given if recorded else None)
    except ConfigError as error:
        raise StoreError(str(error)) from None
    return own
