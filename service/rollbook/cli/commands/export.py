"""Write a run's model or adapter to a folder, or its trajectories to a .jsonl or .parquet file."""

import argparse
import os
from pathlib import Path

from rollbook.cli.options import add_store_arguments, open_run
from rollbook.export.best import best_step
from rollbook.export.trajectories import FORMATS, export_trajectories
from rollbook.runs import locate_blobs
from rollbook_core.errors import ConfigError
from rollbook_storage.weights.versions import step_of_epoch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "out", metavar="OUT", type=Path, nargs="?", help="a new folder, or a new file"
    )
    add_store_arguments(parser)
    parser.add_argument("--blob-url", help="the run's blob store (default: $ROLLBOOK_BLOB_URL)")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, help="a checkpoint's step (default: the newest)")
    which.add_argument("--epoch", type=int, help="an epoch's end, under learner.save_each_epoch")
    which.add_argument("--best", action="store_true", help="the step with the best held-out reward")
    parser.add_argument("--merge", action="store_true", help="merge an adapter into its base model")
    parser.add_argument("--push-to-hub", metavar="REPO", help="upload the model; OUT is optional")
    parser.add_argument("--public", action="store_true", help="let that repository be public")


def run(arguments: argparse.Namespace) -> int:
    out: Path | None = arguments.out and arguments.out.expanduser()
    repo = arguments.push_to_hub
    if not (out or repo):
        raise ConfigError("Name a folder or a file to write, or give --push-to-hub REPO.")
    if arguments.public and not repo:
        raise ConfigError("--public has no effect without --push-to-hub.")
    with open_run(arguments) as source:
        if out and out.suffix.lower() in FORMATS:
            has_step = (arguments.step, arguments.epoch) != (None, None)
            if has_step or arguments.merge or arguments.best or repo:
                raise ConfigError(
                    "--merge, --step, --epoch, --best and --push-to-hub are for a model, "
                    f"but {out} is for rollouts."
                )
            print(f"Wrote {export_trajectories(source, out)} trajectories to {out}")
            return 0
        from rollbook.export.hub import push_to_hub, upload
        from rollbook.export.model import export_model

        locate_blobs(source, arguments.blob_url or os.environ.get("ROLLBOOK_BLOB_URL"))
        step = arguments.step if arguments.epoch is None else step_of_epoch(source, arguments.epoch)
        step = best_step(source) if arguments.best else step
        merge, private = arguments.merge, not arguments.public
        if out is None:
            what, url = push_to_hub(source, repo, step=step, merge=merge, private=private)
        else:
            what = export_model(source, out, step=step, merge=merge)
            print(f"Wrote {what} to {out}")
            if not repo:
                return 0
            url = upload(out, repo, f"{what} of run {source.name}", private=private)
        print(f"Pushed {what} to {url}")
    return 0
