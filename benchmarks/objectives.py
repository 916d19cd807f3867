"""Train each objective's recipe on the same tasks and seeds, and tabulate held-out accuracy.

    python benchmarks/objectives.py TRAIN.jsonl TEST.jsonl --dir /tmp/objectives

Runs are resumable, so calling it again with the same folder trains only what is missing,
and calling it with more steps extends the runs.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from rollbook_storage.queries import reports
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store

CASES = {
    "GRPO": ["grpo"],
    "GRPO, on-policy": ["grpo", "sampler.max_staleness=0"],
    # Enough rollouts in flight that samples really get this old.
    "GRPO, staleness 4": ["grpo", "sampler.max_staleness=4", "sampler.max_concurrent_rollouts=160"],
    "CE-GRPO": ["ce_grpo"],
    "GSPO": ["gspo"],
    "MINIRL": ["minirl"],
    "CISPO": ["cispo"],
    "XPO": ["xpo"],
    "DPO": ["dpo"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--parallel", type=int, default=1, help="runs at once, on a thread each")
    arguments = parser.parse_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    jobs = [(case, seed) for seed in arguments.seeds for case in arguments.cases]
    with ThreadPoolExecutor(arguments.parallel) as pool:
        results = dict(zip(jobs, pool.map(lambda job: measure(arguments, *job), jobs), strict=True))

    print("| Objective | By seed | Mean | Range | Staleness: mean, largest |")
    print("|---|---|---|---|---|")
    for case in arguments.cases:
        runs = [results[case, seed] for seed in arguments.seeds]
        if case == "GRPO":
            print(f"| Untrained | {describe([run['before'] for run in runs])} | |")
        ages = f"{mean(r['staleness'] for r in runs):.1f}, {max(r['oldest'] for r in runs)}"
        print(f"| {case} | {describe([run['after'] for run in runs])} | {ages} |")


def measure(arguments: argparse.Namespace, case: str, seed: int) -> dict[str, float]:
    folder = arguments.dir / f"{case.replace(', ', '-').replace(' ', '-')}-{seed}"
    settings = [
        f"run.dir={folder}",
        "run.name=run",
        f"run.seed={seed}",
        f"data.train={arguments.train}",
        f"data.eval={arguments.test}",
        f"learner.max_steps={arguments.steps}",
        "learner.eval_steps=null",
        f"learner.eval_on_start={case == 'GRPO'}",  # the untrained model is the same for all
    ]
    threads = {"OMP_NUM_THREADS": "1"} if arguments.parallel > 1 else {}
    with Path(f"{folder}.log").open("a") as log:
        command = [sys.executable, "-m", "rollbook", "train", *CASES[case], *settings]
        subprocess.run(command, check=True, stdout=log, stderr=log, env=os.environ | threads)
    with Store(StoreSettings(), folder) as store:
        run = store.run("run")
        evals, steps = reports.evals(run), reports.steps(run)
        ages = [reports.step_metrics(run, step["step"]).get("staleness") or 0 for step in steps]
    return {
        "before": evals[0]["reward"],
        "after": evals[-1]["reward"],
        "staleness": mean(ages),
        "oldest": max(step["max_staleness"] for step in steps),
    }


def describe(scores: list[float]) -> str:
    each = ", ".join(f"{100 * score:.1f}" for score in scores)
    return f"{each} | {100 * mean(scores):.1f} | {100 * (max(scores) - min(scores)):.1f}"


if __name__ == "__main__":
    main()
