"""Delete the bulky parts of runs that are over. Their text, scores and steps stay."""

import argparse
import math
import os
from contextlib import nullcontext

from rollbook.cli.options import add_store_arguments, open_store
from rollbook.runs import WARM_START_SUFFIX, main_run_names, with_own_blobs
from rollbook_core.errors import ConfigError
from rollbook_storage.runs import retention
from rollbook_storage.store import Run, Store

_DAY = 24 * 3600
_PARTS = {
    "weights": "every version and checkpoint: the run can no longer be exported or resumed",
    "pictures": "images and clips: the run can no longer be resumed",
    "tokens": "ids and log-probs: rollouts can no longer be exported, rescored or trained on",
}
_UNITS = {"weights": "files of weights", "pictures": "pictures", "tokens": "trajectories' tokens"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    add = parser.add_argument
    add("--blob-url", help="the runs' bucket, with its secret (default: $ROLLBOOK_BLOB_URL)")
    for part, meaning in _PARTS.items():
        add(f"--{part}", action="store_true", help=meaning)
    add("--older-than", type=float, metavar="DAYS", help="only runs whose last step is this old")
    add("--unfinished", action="store_true", help="also runs that stopped or failed")
    add("--dry-run", action="store_true", help="report, and delete nothing")


def run(arguments: argparse.Namespace) -> int:
    if not (parts := [part for part in retention.PARTS if getattr(arguments, part)]):
        raise ConfigError("Say what to delete, with any of --weights, --pictures and --tokens.")
    if not 0 <= (arguments.older_than or 0) < math.inf:
        raise ConfigError("--older-than must be a number of days, 0 or more.")
    with open_store(arguments) as store:
        blob_url = arguments.blob_url or os.environ.get("ROLLBOOK_BLOB_URL") or None
        store.settings = store.settings.model_copy(update={"blob_url": blob_url})
        for name in _chosen(store, arguments):
            print(f"{name}: {_prune(store.run(name), parts, arguments)}", flush=True)
    return 0


def _chosen(store: Store, arguments: argparse.Namespace) -> list[str]:
    if arguments.run:
        return [arguments.run]
    if arguments.older_than is None and len(names := main_run_names(store)) > 1:
        raise ConfigError(
            f"Choose with --run or --older-than. The store holds: {', '.join(names)}."
        )
    return store.run_names()


def _prune(stored: Run, parts: list[retention.Part], arguments: argparse.Namespace) -> str:
    if why := _why_kept(stored, arguments):
        return f"kept, as {why}"
    if parts != ["tokens"]:
        stored = with_own_blobs(stored)
    with nullcontext() if arguments.dry_run else retention.as_driver(stored):
        counts = {part: retention.count(stored, part) for part in parts}
        for part in parts:
            if counts[part] and not arguments.dry_run:
                retention.delete(stored, part)
    what = ", ".join(f"{count:,} {_UNITS[part]}" for part, count in counts.items())
    return f"{'would delete' if arguments.dry_run else 'deleted'} {what}"


def _why_kept(stored: Run, arguments: argparse.Namespace) -> str | None:
    if (idle := retention.idle_seconds(stored)) is None:
        return "it is in use"
    if idle < (arguments.older_than or 0) * _DAY:
        return f"its last step is {idle / _DAY:.1f} days old"
    if arguments.unfinished:
        return None
    if stored.row().status != "finished":
        return "it has not finished and can be resumed (--unfinished prunes it anyway)"
    main, store = stored.name.removesuffix(WARM_START_SUFFIX), stored.store
    if main not in store.run_names() or store.run(main).row().status != "finished":
        return f"{main} starts from it and has not finished (--unfinished prunes it anyway)"
    return None
