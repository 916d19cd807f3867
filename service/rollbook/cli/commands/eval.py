"""Score a run's weights, or any model or adapter, on held-out tasks, and print the metrics."""

import argparse
import os

from rollbook.cli import INTERRUPTED
from rollbook_core.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", nargs="?", help="a YAML file, or a bundled config's name")
    add("overrides", metavar="key=value", nargs="*", default=[], help="as in sampler.top_p=0.9")
    add("--model", help="a hub id, a model's or adapter's folder, or run:NAME, to score apart")
    add("--adapter", help="a PEFT adapter for the model, likewise")
    add("--data", metavar="[NAME=]FILE", action="append", default=[], help="in place of data.eval")
    add("--reward", metavar="NAME", action="append", default=[], help="in place of rewards")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, help="0, or a kept step (default: the newest)")
    which.add_argument("--best", action="store_true", help="the step with the best held-out reward")


def run(arguments: argparse.Namespace) -> int:
    from rollbook.driver.eval_config import load_for_evaluation
    from rollbook.driver.evaluation import evaluate

    source, overrides = arguments.config, arguments.overrides
    if source and _has_a_name(source):  # there is no config, and this is the first override
        source, overrides = None, [source, *overrides]
    config, apart = load_for_evaluation(
        source,
        overrides,
        model=arguments.model,
        adapter=arguments.adapter,
        data=_sets(arguments.data),
        rewards=arguments.reward,
    )
    result = evaluate(config, arguments.step, best=arguments.best, apart=apart)
    return 0 if result.finished else INTERRUPTED


def _sets(words: list[str]) -> list[str] | dict[str, str]:
    if not any(map(_has_a_name, words)):
        return words
    sets = dict(word.split("=", 1) for word in words if _has_a_name(word))
    if len(sets) < len(words):
        raise ConfigError("--data: give each set a name of its own, as in --data math=a.jsonl.")
    return sets


def _has_a_name(word: str) -> bool:
    name, equals, _ = word.partition("=")
    return bool(equals) and "/" not in name and not os.path.exists(word)
