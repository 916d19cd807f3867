"""Explaining a live or finished run from its rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from rollbook.doctor import Note
from rollbook.output.evaluations import of_set
from rollbook.output.terminal import counted, shorten
from rollbook_learner.objectives.policy_gradient import UsersLoss
from rollbook_learner.objectives.settings import ALGORITHMS
from rollbook_storage.queries import curves, reports
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.queries.reports import Progress
from rollbook_storage.store import Run

_RECENT_STEPS = 10
_MOST_KL, _LEAST_SAMPLE_SIZE, _MOST_MASKED = 0.05, 0.7, 0.3
_FLAT = ("zero_advantage", "flat_group")
_KEEP_ENTROPY = ("epsilon_higher", "kl_coef", "beta")


@dataclass(frozen=True)
class RunStats:
    """All that the checks look at."""

    progress: Progress
    metrics: dict[str, list[float]]
    held_out: dict[str, curves.Curve]
    steps: list[RowDict]
    trajectory_counts: list[RowDict]
    scores: list[RowDict]
    restarts: list[RowDict]
    unusable: list[RowDict]
    loss: str

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(
            reports.progress(run),
            reports.metric_series(run),
            curves.comparable_curves(run, reports.evals(run)),
            reports.steps(run),
            reports.trajectory_counts(run),
            reports.recent_scores(run),
            reports.restarts(run),
            reports.unusable_tasks(run),
            run.row().config["objective"]["loss"],
        )

    def recent(self, name: str) -> float:
        return fmean(self.metrics.get(name, [])[-_RECENT_STEPS:] or [0])


def explain(stats: RunStats) -> Iterator[Note]:
    checks = (
        _state,
        _bottleneck,
        _flat_groups,
        _truncation,
        _entropy,
        _drift,
        _rewards,
        _held_out,
        _restarts_and_unusable_tasks,
    )
    for check in checks:
        yield from check(stats)


def _state(stats: RunStats) -> Iterator[Note]:
    now = stats.progress
    text = f"It is {now.status} at step {now.step}" + (f": {now.reason}" if now.reason else "")
    if now.status == "interrupted":
        yield Note("problem", "state", f"{text}: its driver died. The same command resumes it.")
    else:
        yield Note("problem" if now.status == "failed" else "ok", "state", text.rstrip(".") + ".")
    waits = {
        f"the {w['role']} waits for {w['waiting_for']}" for w in now.workers if w["waiting_for"]
    }
    if waits:
        yield Note("note", "waiting", f"Just now, {'; '.join(sorted(waits))}.")


def _bottleneck(stats: RunStats) -> Iterator[Note]:
    seconds = {part: stats.recent(f"seconds/{part}") for part in ("wait", "train", "publish")}
    if not (total := sum(seconds.values())):
        return
    queues, slowest = stats.progress.queues, max(seconds, key=seconds.__getitem__)
    unscored = queues.get("sampled", 0) + queues.get("scoring", 0)
    untaught = queues.get("teaching", 0) and queues["teaching"] + queues.get("scored", 0)
    if slowest == "train":
        who, advice = "The learner", "Raise learner.ranks, or learner.micro_batch_tokens."
    elif slowest == "publish":
        who, advice = "Publishing", "Use LoRA, a faster blob store or larger steps."
    elif untaught > max(unscored, queues.get("sampling", 0)):
        who, advice = "The teacher", "Raise teacher.replicas."
    elif unscored > queues.get("sampling", 0):
        who = "Scoring"
        advice = "Raise rewarder.replicas, or the judge's max_concurrency."
    else:
        # Once a run is over, its queues no longer tell the two apart.
        who = "Sampling" if queues else "Sampling, with scoring,"
        advice = "Raise sampler.replicas or sampler.max_staleness."
    shares = ", ".join(f"{part} {each / total:.0%}" for part, each in seconds.items())
    text = f"{who} sets the pace. The learner's {total:.1f} s a step: {shares}. {advice}"
    yield Note("note", "bottleneck", text)


def _flat_groups(stats: RunStats) -> Iterator[Note]:
    counts = [line for line in stats.trajectory_counts if line["split"] == "train"]
    flat = sum(line["trajectories"] for line in counts if line["reason"] in _FLAT)
    trained = sum(line["trajectories"] for line in counts if line["status"] == "trained")
    if flat > trained:
        yield Note(
            "warning",
            "flat groups",
            f"{flat / (flat + trained):.0%} of the rollouts taught nothing, as all in their group "
            f"got one reward (lately {stats.recent('reward'):.2f} on average). The tasks are too "
            "hard or too easy: change them, or raise sampler.num_generations or the temperature. "
            "Over several epochs, data.skip_flat_after stops sampling such tasks.",
        )


def _truncation(stats: RunStats) -> Iterator[Note]:
    if (share := stats.recent("truncated_ratio")) > 0.25:
        yield Note(
            "warning",
            "truncation",
            f"{share:.0%} of recent rollouts were cut off by a limit, so rewards judge unfinished "
            "replies. Raise sampler.max_new_tokens, or an agent's max_turns or max_prompt_tokens.",
        )


def _entropy(stats: RunStats) -> Iterator[Note]:
    series = stats.metrics.get("entropy", [])
    if len(series) >= 6 and (last := fmean(series[-3:])) < 0.2 * (first := fmean(series[:3])):
        own = ALGORITHMS.get(stats.loss, UsersLoss).option_keys()
        keys = " or ".join(f"objective.{key}" for key in _KEEP_ENTROPY if key in own)
        yield Note(
            "warning",
            "entropy collapse",
            f"Entropy fell from {first:.2f} to {last:.2f}, so the policy has all but stopped "
            "exploring. Unless the tasks are solved, lower learner.learning_rate"
            f"{keys and f', or raise {keys}'}.",
        )


def _drift(stats: RunStats) -> Iterator[Note]:
    if "masked_ratio" in stats.metrics and (masked := stats.recent("masked_ratio")) > _MOST_MASKED:
        advice = "Widen the masks, or lower sampler.max_staleness or learner.learning_rate."
        yield Note("warning", "masks", f"The masks drop {masked:.0%} of recent tokens. {advice}")
    takes_masks = "token_mask" in ALGORITHMS.get(stats.loss, UsersLoss).option_keys()
    if not (takes_masks and "sampler_kl" in stats.metrics):
        return
    kl, size = stats.recent("sampler_kl"), stats.recent("effective_sample_size")
    if kl <= _MOST_KL and size >= _LEAST_SAMPLE_SIZE:
        return
    if stats.recent("staleness") > 0:
        advice = "Lower sampler.max_staleness or learner.learning_rate"
    else:
        advice = (
            "The weights are the same, so the two compute differently, or a hint or a sampling "
            "setting is the sampler's alone. Try model.torch_dtype: float32 or the other "
            "sampler.engine, and keep model.routing_replay on"
        )
    if "masked_ratio" not in stats.metrics:
        advice += ". objective.token_mask: [0.5, 2] drops the tokens that differ most"
    yield Note(
        "warning",
        "drift",
        f"The learner has drifted from the sampler: their KL is {kl:.3f} a token, and the "
        f"effective sample size is {size:.0%}. {advice}.",
    )


def _rewards(stats: RunStats) -> Iterator[Note]:
    for function, count in Counter(line["function"] for line in stats.scores).items():
        errors = Counter(
            s["error"] for s in stats.scores if s["function"] == function and s["error"]
        )
        if (share := errors.total() / count) > 0.05:
            commonest = shorten(errors.most_common(1)[0][0], 200)
            yield Note(
                "problem" if share > 0.5 else "warning",
                "failing reward",
                f"{function} failed on {share:.0%} of its last {count} rollouts. If it has a "
                f"weight, those were not trained on. Most often: {commonest} "
                "(`rollbook rescore` can fill them in.)",
            )


def _held_out(stats: RunStats) -> Iterator[Note]:
    for name, curve in stats.held_out.items():
        yield from _fall_of_curve(stats, name, curve)


def _fall_of_curve(stats: RunStats, name: str, curve: curves.Curve) -> Iterator[Note]:
    if len(points := curve.points) < 2:
        return
    best, last = max(points, key=lambda point: point.reward), points[-1]
    since = [s["reward"] for s in stats.steps[best.step : last.step] if s["reward"] is not None]
    third = max(1, len(since) // 3)
    # One standard error of the difference, taking rewards to vary as they do in training.
    noise = stats.recent("reward/std") * (2 / curve.tasks) ** 0.5
    if since and best.reward - last.reward > noise:
        before, after = fmean(since[:third]), fmean(since[-third:])
        fell = (
            f"Held-out reward{of_set(name)} fell from {best.reward:.3f} at step {best.step} to "
            f"{last.reward:.3f} at step {last.step}"
        )
        if after > before:
            why = "The policy is fitting its tasks or gaming the reward: read its rollouts."
            rose = f"while training reward rose from {before:.3f} to {after:.3f}"
            yield Note("warning", "overfitting", f"{fell}, {rose}. {why}")
        else:
            why = "Training is unstable: lower learner.learning_rate."
            yield Note("warning", "regression", f"{fell}, and training reward did not rise. {why}")


def _restarts_and_unusable_tasks(stats: RunStats) -> Iterator[Note]:
    for role, count in Counter(line["role"] for line in stats.restarts).items():
        reason = [line["reason"] for line in stats.restarts if line["role"] == role][-1]
        text = f"The {role} was replaced {counted(count, 'time')}, last because {reason}."
        yield Note("warning", "restarts", text)
    for line in stats.unusable:
        text = f"{line['tasks']} {line['split']} tasks could not be used: {line['reason']}."
        yield Note("warning", "unusable tasks", text)
