"""Write a run's model or adapter to a folder, or its trajectories to a .jsonl or .parquet file."""

import argparse
import os
from pathlib import Path

from rollbook.commands.options import add_store_arguments, open_run
from rollbook.export.trajectories import FORMATS, export_trajectories
from rollbook.other_runs import locate_blobs
from rollbook_core.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder, or a new file")
    add_store_arguments(parser)
    parser.add_argument("--blob-url", help="the run's blob store (default: $ROLLBOOK_BLOB_URL)")
    parser.add_argument("--step", type=int, help="a checkpoint's step (default: the newest)")
    parser.add_argument("--merge", action="store_true", help="merge an adapter into its base model")


def run(arguments: argparse.Namespace) -> int:
    out: Path = arguments.out.expanduser()
    with open_run(arguments) as source:
        if out.suffix.lower() in FORMATS:
            if arguments.merge or arguments.step is not None:
                raise ConfigError(f"--merge and --step choose a model, but {out} is for rollouts.")
            print(f"Wrote {export_trajectories(source, out)} trajectories to {out}")
            return 0
        from rollbook.export.model import export_model

        locate_blobs(source, arguments.blob_url or os.environ.get("ROLLBOOK_BLOB_URL"))
        what = export_model(source, out, step=arguments.step, merge=arguments.merge)
        print(f"Wrote {what} to {out}")
    return 0
