"""Score completions on demand over HTTP. Callers must send $ROLLBOOK_API_TOKEN if it is set."""

import argparse
import sys

from rollbook.cli import listening
from rollbook.cli.commands.score import add_reward_arguments, scorer_from
from rollbook_rewarder.server import MAX_BODY_BYTES, reward_app


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reward_arguments(parser)
    listening.add_listening_arguments(parser, 8100, MAX_BODY_BYTES)


def run(arguments: argparse.Namespace) -> int:
    host, most = arguments.host, listening.body_limit(arguments)
    token = listening.token_in("ROLLBOOK_API_TOKEN")
    scorer = scorer_from(arguments)
    app = reward_app(scorer, host=host, token=token, max_body_bytes=most)
    with listening.listen(host, arguments.port) as listener, scorer:
        print(f"Scoring at {listening.address(host, listener)}/score", file=sys.stderr)
        listening.serve(app, listener)
    return 0
