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
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder, or a new file")
    add_store_arguments(parser)
    parser.add_argument("--blob-url", help="the run's blob store (default: $ROLLBOOK_BLOB_URL)")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, help="a checkpoint's step (default: the newest)")
    which.add_argument("--epoch", type=int, help="an epoch's end, under learner.save_each_epoch")
    which.add_argument("--best", action="store_true", help="the step with the best held-out reward")
    parser.add_argument("--merge", action="store_true", help="merge an adapter into its base model")


def run(arguments: argparse.Namespace) -> int:
    out: Path = arguments.out.expanduser()
    with open_run(arguments) as source:
        if out.suffix.lower() in FORMATS:
            if (
                arguments.merge
                or arguments.best
                or (arguments.step, arguments.epoch) != (None, None)
            ):
                raise ConfigError(
                    "--merge, --step, --epoch and --best choose a model, "
                    f"but {out} is for rollouts."
                )
            print(f"Wrote {export_trajectories(source, out)} trajectories to {out}")
            return 0
        from rollbook.export.model import export_model

        locate_blobs(source, arguments.blob_url or os.environ.get("ROLLBOOK_BLOB_URL"))
        step = arguments.step if arguments.epoch is None else step_of_epoch(source, arguments.epoch)
        step = best_step(source) if arguments.best else step
        what = export_model(source, out, step=step, merge=arguments.merge)
        print(f"Wrote {what} to {out}")
    return 0
