"""Running many training cases in one launch of real ranks, and each in one process too."""

import gc
import os
import shutil
import traceback
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from rollbook_core.models.settings import ModelSettings
from rollbook_core.teaching import TeacherScore, TokenScores
from rollbook_core.types import FORCED, Episode, Row, Sampling, Span, TokenMasks, Trajectory, Turn
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.parallel.mesh import ParallelDims, init_process_group
from rollbook_learner.parallel.rendezvous import Rendezvous, new_meeting_file
from rollbook_learner.parallel.settings import LayoutSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from tests.support.local_workers import context
from tests.support.mixtures import with_planted_experts
from tests.support.models import FAMILIES
from tests.support.records import group

# Uneven on purpose: an odd number of groups, one-token and odd-length replies, a long one.
LENGTHS = [[1, 3, 20, 41], [5, 2, 9], [7, 1]]


@dataclass(frozen=True)
class Case:
    family: str
    layout: dict
    objective: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    learner: dict = field(default_factory=dict)
    sampling: dict = field(default_factory=dict)
    lengths: list = field(default_factory=lambda: LENGTHS)
    steps: int = 1
    constrained: bool = False  # as if a grammar had allowed only some tokens
    resumes: "Case | None" = None  # go on from this case's checkpoint

    @property
    def name(self):
        options = self.layout | self.objective | self.model | self.learner | self.sampling
        words = [self.family, *(f"{key}={Path(str(value)).name}" for key, value in options.items())]
        words += ["few"] * (self.lengths != LENGTHS) + [f"steps={self.steps}"] * (self.steps > 1)
        words += ["constrained"] * self.constrained
        words += [f"after({self.resumes.name})"] if self.resumes else []
        return ",".join(words).replace("_size", "").replace(" ", "")[:240]

    @property
    def ranks(self):
        return LayoutSettings(**self.layout).world_size


def make_batch(case, prompts, step):
    """Stored log-probs are far enough from the model's that some tokens are clipped."""
    random, groups = np.random.default_rng(step), []
    sampling, pairs = Sampling(256, **case.sampling), case.objective.get("loss") == "DPO"
    for number, sizes in enumerate(case.lengths):
        prompt, pictures = prompts[number % len(prompts)]
        members = []
        for place, size in enumerate(sizes[:2] if pairs else sizes):
            reply = [*random.integers(20, 22, 2), *random.integers(50, 250, size)][:size]
            span = Span(len(prompt), 0, random.normal(-5.9, 0.3, size).astype(np.float32))
            if case.constrained and place != 1:
                span = replace(span, allowed=_masks(reply, random))
            rows = (Row(np.append(prompt, reply), (span,)),)
            origin = "reference" if pairs and place else "policy"
            members.append(Trajectory(rows, "", "stop", sampling, 0, origin, pictures=pictures))
        scored = group(random.random(len(members)).tolist(), members, number=number)
        records = [_with_what_it_reads(case.objective, each, random) for each in scored.records]
        groups.append(replace(scored, records=records))
    if experts := FAMILIES.get(case.family, {}).get("num_experts"):
        return with_planted_experts(groups, experts)
    return groups


def _masks(reply, random):
    allowed = random.random((len(reply), 256)) < 0.3
    allowed[range(len(reply)), reply] = True
    lines = np.where(np.arange(len(reply)) % 3 == 2, FORCED, np.arange(len(reply)))
    return TokenMasks(np.packbits(allowed, axis=1, bitorder="little"), lines)


def _with_what_it_reads(objective, record, random):
    """Make up a teacher's scores, and a turn for each token, where the objective needs them."""
    [row] = record.trajectory.rows
    [span], size = row.spans, row.sampled_tokens
    if objective.get("loss") == "OPD":
        top_k = objective.get("teacher_top_k", 0)
        ids = np.array([random.choice(250, top_k, replace=False) for _ in range(size)])
        logprobs = random.normal(-5, 0.5, (size, 1 + top_k)).astype(np.float32)
        scores = TokenScores(logprobs[:, 0], ids, logprobs[:, 1:])
        record = replace(record, teacher=TeacherScore("default", "1", scores))
    if "turn_credit" in objective:
        spans = [Span(span.start + n, 0, span.logprobs[n : n + 1], turn=n + 1) for n in range(size)]
        turns = tuple(Turn("", "completed", observation=str(n % 3)) for n in range(size))
        rows = (replace(row, spans=tuple(spans)),)
        played = replace(record.trajectory, rows=rows, episode=Episode(turns))
        record = replace(record, trajectory=played)
    return record


def run_case(case, models, out, ranks=None):
    """Train, checkpoint into `out`, and return the outcome and a probe."""
    folder, prompts, blobs = models[case.family]
    model = ModelSettings(name=str(folder), **case.model)
    objective = ObjectiveSettings(**case.objective)
    options = {"learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.05}
    # Time goes by the number of micro-batches. These budgets leave each of two replicas a few.
    has_replicas = LayoutSettings(**case.layout).replicas > 1
    options |= {"micro_batch_tokens": 48 if has_replicas else 80, "loss_seq_chunk_size": 16}
    learner = LearnerSettings(**options | case.learner | (case.layout if ranks else {}))
    policy = Policy(
        model,
        learner,
        0,
        frozen_models=dict.fromkeys(
            objective.algorithm.frozen_models(), ModelSettings(name=str(folder))
        ),
        checkpoint=out.parent / case.resumes.name if case.resumes and ranks else None,
        read=blobs.__getitem__,
        ranks=ranks,
    )
    trainer, before = Trainer(policy, objective, learner), case.resumes.steps if case.resumes else 0
    for step in range(before if ranks else 0, before + case.steps):
        groups = make_batch(case, prompts, step)
        batch = [assign_advantages(each, objective, 0, None) for each in groups]
        outcome = trainer.train_step(batch, step, {0: 1})
    policy.save_checkpoint(out)
    return outcome, trainer.probe(*prompts[0]).logprobs


def launch(cases, models, out):
    """Return each case's result by name, or its traceback, after which the ranks start anew."""
    size, results = cases[0].ranks, context.SimpleQueue()
    meeting, processes = new_meeting_file(), []
    for rank in range(size):
        arguments = Rendezvous(meeting, rank), cases, models, out, results
        processes.append(context.Process(target=_rank, args=arguments, daemon=True))
        processes[-1].start()
    found = {}
    try:
        while len(found) < len(cases):
            if not results._reader.poll(180):
                found[cases[len(found)].name] = "the ranks hung"
                break
            name, result = results.get()
            found[name] = result
            if isinstance(result, str):
                break
    finally:
        for process in processes:
            process.kill()
            process.join()
        meeting.unlink()
    left = [case for case in cases if case.name not in found]
    return found | (launch(left, models, out) if left else {})


@cache
def _parallel_dims(*sizes):
    keys = ("ranks", "tp_size", "pp_size", "ep_size", "cp_size")
    return ParallelDims(LayoutSettings(**dict(zip(keys, sizes, strict=True))))


def _rank(rendezvous, cases, models, out, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    init_process_group(rendezvous, cases[0].ranks)
    for case in cases:
        gc.freeze()  # DeepSpeed collects garbage as it starts, which would walk every module
        try:
            layout = LayoutSettings(**case.layout)
            ranks = _parallel_dims(
                case.ranks, layout.tp_size, layout.pp_size, layout.ep_size, layout.cp_size
            )
            own = out / f"rank{rendezvous.rank}"
            shutil.rmtree(own, ignore_errors=True)
            if case.resumes:
                own.mkdir(exist_ok=True)
                (own / case.resumes.name).symlink_to(out / case.resumes.name)
            result = run_case(case, models, own / "new", ranks)
            files = [str(f.relative_to(own / "new")) for f in own.glob("new/**/*.safetensors")]
            if Path(own, "new").exists():
                shutil.copytree(own / "new", out / case.name, dirs_exist_ok=True)
            by_rank = ranks.all_gather_object((result, files))
        except Exception:
            results.put((case.name, traceback.format_exc()))
            raise
        if ranks.is_leader:
            results.put((case.name, by_rank))
