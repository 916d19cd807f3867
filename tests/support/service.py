"""The API on a real socket, and runs for it that no driver has started."""

import threading
from contextlib import contextmanager

import uvicorn

from rollbook.api.app import create_app
from rollbook.cli.listening import address, listen
from rollbook.config import load_config


@contextmanager
def serving(store, **options):
    """Yield the URL of the app, served by a thread."""
    config = uvicorn.Config(create_app(store, **options), log_level="warning", ws="none")
    server = uvicorn.Server(config)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield address("127.0.0.1", listener)
        finally:
            server.should_exit = True
            thread.join()


def describe(run, *overrides, family=None):
    """Give a run the quickstart's config, as its driver would, and return that."""
    config = load_config("quickstart", overrides)
    with run.write() as db:
        run.update(
            db, config=config.for_the_record(), identity={"family": family}, status="running"
        )
    return config
