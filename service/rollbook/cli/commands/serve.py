"""Serve the REST API, the metrics and the viewer.

If $ROLLBOOK_API_TOKEN (to write and read) or $ROLLBOOK_READ_TOKEN is set, callers must send one.
"""

import argparse
import os
import sys

from rollbook.api.app import create_app
from rollbook.api.bodies import MAX_BODY_BYTES, MAX_QUEUED_TASKS, Limits
from rollbook.cli import listening
from rollbook.cli.options import add_store_arguments, open_catalog
from rollbook_core.errors import ConfigError
from rollbook_core.net.guard import Tokens
from rollbook_storage.settings import StoreSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser, one_run=False)
    add = parser.add_argument
    add("--blob-url", help="as store.blob_url (default: $ROLLBOOK_BLOB_URL, else in --dir)")
    listening.add_listening_arguments(parser, 8000, MAX_BODY_BYTES)
    add("--max-queued-tasks", type=int, default=MAX_QUEUED_TASKS, help="(default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_queued_tasks < 1:
        raise ConfigError("--max-queued-tasks must be at least 1.")
    limits = Limits(listening.body_limit(arguments), arguments.max_queued_tasks)
    tokens = Tokens(*map(listening.token_in, ("ROLLBOOK_API_TOKEN", "ROLLBOOK_READ_TOKEN")))
    tokens.check_fit_for(host := arguments.host)
    with (
        # A shared service starts before its first run does.
        open_catalog(arguments, _blob_url(arguments), create=True) as catalog,
        listening.listen(host, arguments.port) as listener,
    ):
        app = create_app(catalog, host=host, tokens=tokens, limits=limits)
        print(f"Serving at {listening.address(host, listener)}", file=sys.stderr)
        listening.serve(app, listener)
    return 0


def _blob_url(arguments: argparse.Namespace) -> str | None:
    url = arguments.blob_url or os.environ.get("ROLLBOOK_BLOB_URL") or None
    try:
        return StoreSettings(blob_url=url).blob_url
    except ValueError:
        raise ConfigError("--blob-url must be minio://…, s3://… or a folder.") from None
