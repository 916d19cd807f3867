"""Audit a run's rows and blobs against what must always hold. Exits with 1 if anything fails."""

import argparse
import json
import os
from dataclasses import asdict

from rollbook.cli.options import add_store_arguments, open_store
from rollbook.output.terminal import printable
from rollbook.runs import locate_blobs
from rollbook_storage.queries.audit import Finding, audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    blobs = parser.add_mutually_exclusive_group()
    blobs.add_argument(
        "--blob-url", help="the run's bucket, with keys (default: $ROLLBOOK_BLOB_URL)"
    )
    blobs.add_argument("--no-blobs", action="store_true", help="check the database alone")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each check")


def run(arguments: argparse.Namespace) -> int:
    failed = 0
    with open_store(arguments) as store:
        names = [arguments.run] if arguments.run else store.run_names()
    for name in names:
        with open_store(arguments) as store:  # anew, as each run has its own blob store
            stored = store.run(name)
            if not arguments.no_blobs:
                locate_blobs(stored, arguments.blob_url or os.environ.get("ROLLBOOK_BLOB_URL"))
            if not arguments.json:
                print(f"Run {name}")
            for finding in audit(stored, blobs=not arguments.no_blobs):
                if finding.violations:
                    failed += 1
                line = json.dumps({"run": name, **asdict(finding)})
                print(line if arguments.json else _describe(finding))
    if not arguments.json:
        print(f"{failed} of the checks failed." if failed else "Every check holds.")
    return 1 if failed else 0


def _describe(finding: Finding) -> str:
    lines = [f"  {'FAILED' if finding.violations else 'ok':6}  {finding.check}: {finding.claim}"]
    lines += [f"            {printable(example)}" for example in finding.examples]
    if more := finding.violations - len(finding.examples):
        lines.append(f"            and {more} more")
    return "\n".join(lines)
