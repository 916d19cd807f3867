"""Rollouts that the quickstart's model needs to close half its gap to a teacher.

    python -m benchmarks.distillation TEACHER_FOLDER --dir DIR [--seeds 0 1]

The teacher is an exported model. Every run is synchronous, and stops once an evaluation finds it
halfway there. Rollouts of flat groups count too.
"""

import argparse
from pathlib import Path

import rollbook
from rollbook.output.terminal import table

# Each one's recipe, its steps between evaluations, and its changes.
CASES = {
    "OPD, top 16": ("opd", 2, []),
    "OPD, sampled token": ("opd", 4, ["objective.teacher_top_k=0"]),
    "GRPO": ("quickstart", 2, []),
    "GRPO, one group a step": ("quickstart", 6, ["learner.groups_per_step=1"]),
}


def held_out(result: rollbook.Result) -> dict[int, float]:
    return dict(result.table("evals")[["step", "reward"]].itertuples(index=False))


def climb(recipe: str, stride: int, words: list[str], target: float) -> tuple[int, float]:
    """Return the training rollouts that it sampled until it reached `target`, and its accuracy."""

    def stop_when_there(event: rollbook.Event) -> None:
        if event.kind == "eval" and event.metrics["reward"] >= target:
            event.stop()

    words = [*words, "sampler.max_staleness=0", "learner.eval_on_start=false"]
    words += [f"learner.eval_steps={stride}", "learner.max_steps=100"]
    result = rollbook.train(recipe, words, callbacks=[stop_when_there])
    curve = held_out(result)
    step = min((step for step, accuracy in curve.items() if accuracy >= target), default=100)
    rollouts = result.table("trajectories").query(f"split == 'train' and policy_step < {step}")
    return len(rollouts), curve[step]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher")
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    models = {"student": [], "teacher": [f"model.name={arguments.teacher}"]}
    student, teacher = (
        held_out(rollbook.evaluate("quickstart", [f"run.dir={arguments.dir / name}", *words]))[0]
        for name, words in models.items()
    )
    lines = []
    for case in arguments.cases:
        recipe, stride, words = CASES[case]
        if recipe == "opd":
            words = [*words, f"objective.teacher_model={arguments.teacher}"]
        for seed in arguments.seeds:
            own = [f"run.dir={arguments.dir / f'{case} {seed}'}", f"run.seed={seed}"]
            lines.append([case, seed, *climb(recipe, stride, words + own, (student + teacher) / 2)])
    print(f"Student: {student:.1%}. Teacher: {teacher:.1%}.")
    print(table(["run", "seed", "rollouts", "accuracy"], lines))


if __name__ == "__main__":
    main()
