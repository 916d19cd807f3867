"""The quickstart with a sampler that disagrees with its learner, with and without a mask.

    python -m benchmarks.masks --dir DIR [--seeds 0 1] [--steps 12] [--noise 1.5]

Normal noise is added to the sampler's logits. The last weights are evaluated without it.
"""

import argparse
from functools import partial
from pathlib import Path

import pytest

import rollbook
from rollbook.output.terminal import table
from tests.support import local_workers

CASES = {
    "no noise": None,
    "no mask": [],
    "token_mask": ["objective.token_mask=[0.5, 2]"],
    "shift_mask": ["objective.shift_mask=0.2"],
}
METRICS = ["sampler_kl", "effective_sample_size", "masked_ratio", "grad_norm"]


def measure(arguments: argparse.Namespace, case: str, seed: int) -> list[float | None]:
    words = [
        f"run.dir={arguments.dir / f'{case} {seed}'}",
        f"run.seed={seed}",
        *(CASES[case] or ()),
    ]
    words += [f"learner.max_steps={arguments.steps}", "sampler.max_staleness=0"]
    words += ["learner.eval_steps=null"]
    words += ["learner.max_logprob_gap=100"]  # or the run would stop at its first step
    noise = 0 if CASES[case] is None else arguments.noise
    with pytest.MonkeyPatch.context() as patch:
        local_workers.install(patch, partial(local_workers.add_noise_to_logits, noise))
        trained = rollbook.train("quickstart", [*words, "data.eval=null"])
        local_workers.install(patch)
        accuracy = rollbook.evaluate("quickstart", words).table("evals")["reward"].iloc[-1]
    means = trained.table("metrics").groupby("name")["value"].mean()
    return [accuracy, *map(means.get, METRICS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--noise", type=float, default=1.5, help="its standard deviation")
    arguments = parser.parse_args()
    jobs = [(case, seed) for case in arguments.cases for seed in arguments.seeds]
    lines = [[*job, *measure(arguments, *job)] for job in jobs]
    print(table(["run", "seed", "accuracy", *METRICS], lines))


if __name__ == "__main__":
    main()
