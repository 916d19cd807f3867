"""The private tables. The public views are in the migrations.

The tables come in the order of a run's work: the run and its workers, tasks, versions and steps,
groups, and trajectories. A group is the unit of work. Its status moves along one of these lines:

    queued → sampling → sampled → scoring → scored → ready → trained      (a training task)
    queued → sampling → sampled → scoring → evaluated                     (a held-out task)

If the run has a teacher, `teaching → taught` comes between `scored` and `ready`. A group can also
end as `dropped` or `failed`, with a reason. `sampling`, `scoring` and `teaching` are leases.
"""

from typing import Any

import sqlalchemy as sa

from rollbook_storage.db.columns import Column, ColumnType, ErrorText, Id, Json, Now, Number, Text

# With where a lost lease sends the group.
LEASED = {"sampling": "queued", "scoring": "sampled", "teaching": "scored"}
BEING_SAMPLED = ("queued", "sampling")
# Added to the epoch of a task that stays flat, or every draw would pass over it in the queue.
SET_ASIDE = 1 << 30
UNSCORED = (*BEING_SAMPLED, "sampled", "scoring")
UNREADY = (*UNSCORED, "scored", "teaching", "taught")
OPEN = (*UNREADY, "ready")
RUN_FINISHED = "run_finished"  # why a group was dropped that a longer run would take up again
# Why a task is skipped in training, and in evaluations, if it is in both.
HELD_OUT, TRAINED_ON = "held_out", "trained_on"

metadata = sa.MetaData()


def _id() -> sa.Column[int]:
    return sa.Column("id", Id, primary_key=True)


def _link(name: str, table: str, *, nullable: bool = False, **options: Any) -> sa.Column[int]:
    return sa.Column(name, Id, sa.ForeignKey(f"rb_{table}.id"), nullable=nullable, **options)


def _part_of(name: str, table: str, **options: Any) -> sa.Column[int]:
    owner = sa.ForeignKey(f"rb_{table}.id", ondelete="CASCADE")
    return sa.Column(name, Id, owner, nullable=False, **options)


def _required(name: str, kind: ColumnType, **options: Any) -> Column:
    return sa.Column(name, kind, nullable=False, **options)


runs = sa.Table(
    "rb_runs",
    metadata,
    _id(),
    _required("name", Text, unique=True),
    _required("blob_prefix", Text),
    _required("status", Text),
    sa.Column("reason", ErrorText),
    _required("config", Json),
    _required("identity", Json),  # what a resumed run's config may not contradict
    sa.Column("driver_id", Id),
    sa.Column("learner_id", Id),  # the only worker whose commits are accepted
    _required("created_at", Number, default=Now()),
    sa.Column("eval_settings", Json),  # those of the evaluations that the learner asks for
    # Of a branch. Its steps up to `parent_step` are copies, which the views leave out.
    sa.Column("parent", Text),
    sa.Column("parent_step", sa.Integer),
    sa.Column("ancestors", Json),  # see `rollbook_storage.runs.branches.Ancestor`
)

# One for each start of a run.
configs = sa.Table(
    "rb_configs",
    metadata,
    _id(),
    _link("run_id", "runs", index=True),
    _required("config", Json),
    sa.Column("reward_versions", Json),
)

workers = sa.Table(
    "rb_workers",
    metadata,
    _id(),
    _link("run_id", "runs", index=True),
    _required("role", Text),
    _required("host", Text),
    _required("pid", sa.Integer),
    _required("expires_at", Number),  # its leases last until then; 0 once it has left
    sa.Column("waiting_for", Text),
    sa.Column("version", sa.Integer),  # kept from clean-up while the worker loads it
)

# For turns on a shared GPU.
tickets = sa.Table("rb_tickets", metadata, _id(), _link("worker_id", "workers"))

restarts = sa.Table(
    "rb_restarts",
    metadata,
    _id(),
    _link("run_id", "runs", index=True),
    _required("role", Text),
    _required("reason", ErrorText),
    _required("at", Number, default=Now()),
)

# What `rollbook prune` has deleted.
prunings = sa.Table(
    "rb_prunings",
    metadata,
    _link("run_id", "runs", primary_key=True),
    sa.Column("part", Text, primary_key=True),
    _required("at", Number, default=Now()),
)

datasets = sa.Table(
    "rb_datasets",
    metadata,
    _id(),
    _link("run_id", "runs"),
    _required("split", Text),
    _required("source", Text),
    _required("digest", Text),
    sa.Column("posted", sa.BigInteger),  # how many tasks the API has added to it
    sa.Column("screened", sa.BigInteger),  # how many held-out keys it was last compared with
    sa.Column("name", Text),  # of a held-out set; unset, it is `eval`
    sa.UniqueConstraint("run_id", "split", "digest", name="rb_datasets_content"),
)

tasks = sa.Table(
    "rb_tasks",
    metadata,
    _id(),
    _link("run_id", "runs"),
    _link("dataset_id", "datasets"),
    _required("position", sa.BigInteger),
    _required("key", Text),
    _required("prompt", Text),
    sa.Column("answer", Text),
    sa.Column("exact", Json),  # the fields that the text columns do not hold exactly
    _required("epoch", sa.Integer, default=0),  # the next to draw it in; see SET_ASIDE
    _required("turn", sa.BigInteger),  # its place in that epoch's order
    sa.Column("skip_reason", Text),
    sa.Column("idempotency_key", Text),
    sa.Column("digest", Text),  # of what was posted with that key
    sa.Column("source", Text),  # its own file; unset, its data set's
    sa.Column("first_epoch", sa.Integer),  # the one in which it joined this run; unset, 0
    sa.Column("added_step", sa.Integer),  # after which a resume added it
    # What a branch's ancestors found, whose groups it does not have.
    sa.Column("inherited_trained", sa.Boolean),
    sa.Column("inherited_flat", sa.Integer),  # flat groups in a row
    sa.Index("rb_tasks_queue", "dataset_id", "epoch", "turn"),
    sa.Index("rb_tasks_pages", "run_id", "id"),
    sa.Index(
        "rb_tasks_idempotency",
        "idempotency_key",
        "dataset_id",
        unique=True,
        sqlite_where=sa.text("idempotency_key IS NOT NULL"),
        postgresql_where=sa.text("idempotency_key IS NOT NULL"),
    ),
)

# Digests of the held-out tasks. See `rollbook_storage.queues.held_out`.
held_out = sa.Table(
    "rb_held_out",
    metadata,
    _link("run_id", "runs", primary_key=True),
    sa.Column("key", Text, primary_key=True),
)

# Likewise for the tasks that trained the weights that a branch began with.
trained_keys = sa.Table(
    "rb_trained_keys",
    metadata,
    _link("run_id", "runs", primary_key=True),
    sa.Column("matcher", Text, primary_key=True),  # how tasks were turned into these keys
    sa.Column("key", Text, primary_key=True),
)

versions = sa.Table(
    "rb_versions",
    metadata,
    _link("run_id", "runs", primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True),
    _required("step", sa.Integer),
    sa.Column("kind", Text),  # NULL for version 0, the model as named
    sa.Column("files", Json),  # name to digest; NULL once cleaned up
    sa.Column("checkpoint", Json),  # likewise, for what the learner needs to resume here
    sa.Column("epochs", sa.Integer),  # those that had ended, if it is kept for that reason
    sa.Column("probe", Json),  # tokens and the learner's log-probs of them, for samplers to check
    sa.Column("gap", Number),  # the largest that a sampler has measured on the probe
    _required("abandoned", sa.Boolean, default=False),
    _required("created_at", Number, default=Now()),
    sa.Column("kept_for", Text),  # why the last clean-up left its checkpoint
    sa.Column("kept_bytes", sa.BigInteger),  # without those that a later kept step shares
)

steps = sa.Table(
    "rb_steps",
    metadata,
    _id(),
    _link("run_id", "runs"),
    _required("step", sa.Integer),
    _required("version", sa.Integer),  # the one it published, and is abandoned with
    sa.Column("skip_reason", Text),
    sa.Column("reward", Number),
    sa.Column("loss", Number),
    sa.Column("on_policy_gap", Number),  # to the sampler, on tokens from the learner's own weights
    _required("trained_tokens", sa.BigInteger),
    _required("max_staleness", sa.Integer),
    _required("seconds", Number),
    sa.Column("config_id", Id),
    sa.UniqueConstraint("run_id", "version", name="rb_steps_version"),
)

metrics = sa.Table(
    "rb_metrics",
    metadata,
    _link("step_id", "steps", primary_key=True),
    sa.Column("name", Text, primary_key=True),
    sa.Column("value", Number),
)

evals = sa.Table(
    "rb_evals",
    metadata,
    _id(),
    _link("run_id", "runs", index=True),
    _link("dataset_id", "datasets"),
    _required("version", sa.Integer),
    sa.Column("settings", Json),
    sa.Column("on_curve", sa.Boolean),
)

# See `rollbook_storage.runs.pass_rules`.
pass_rules = sa.Table(
    "rb_pass_rules",
    metadata,
    _link("run_id", "runs", primary_key=True),
    sa.Column("function", Text, primary_key=True),
    _required("threshold", Number),
    _required("place", sa.Integer),
)

groups = sa.Table(
    "rb_groups",
    metadata,
    _id(),
    _link("run_id", "runs"),
    _link("task_id", "tasks", index=True),
    _link("eval_id", "evals", nullable=True, index=True),
    _required("epoch", sa.Integer),
    _required("status", Text),
    sa.Column("reason", Text),
    _required("given", sa.Boolean, default=False),  # offline: copied in, not sampled by this run
    sa.Column("worker_id", Id),
    _required("fence", sa.Integer, default=0),  # rises with every lease
    _required("lost_leases", sa.Integer, default=0),
    sa.Column("policy_step", sa.Integer),  # the step of its oldest token's version
    sa.Column("newest_version", sa.Integer),
    sa.Column("missing", sa.Integer),  # rollouts to sample in place of failed ones
    sa.Column("settled_step", sa.Integer),  # the step that replaced it, as it was flat
    _required("trained_count", sa.Integer, default=0),
    sa.Column("trained_step", sa.Integer),
    sa.Index("rb_groups_queue", "run_id", "status", "id"),
    sa.Index("rb_groups_settled", "run_id", "settled_step"),
    sa.Index("rb_groups_in_order", "run_id", "id"),
)

# Which groups were in each step's batch.
uses = sa.Table(
    "rb_uses",
    metadata,
    _link("step_id", "steps", primary_key=True),
    _link("group_id", "groups", primary_key=True, index=True),
)

trajectories = sa.Table(
    "rb_trajectories",
    metadata,
    _id(),
    _link("group_id", "groups", index=True),
    _required("origin", Text),
    _required("ending", Text),
    _required("seed", sa.BigInteger),
    sa.Column("policy_version", sa.Integer),
    _required("prompt_tokens", sa.Integer),
    _required("completion_tokens", sa.Integer),
    _required("completion", Text),
    sa.Column("reward", Number),
    sa.Column("advantage", Number),
    sa.Column("left_out", Text),  # why it is not trained on, though its group may be
    _required("turns", sa.Integer),
    sa.Column("final_answer", Text),
    sa.Column("error", ErrorText),
    sa.Index("rb_trajectories_reward", "reward"),
    sa.Index("rb_trajectories_ending", "ending", "group_id"),
    sa.Index("rb_trajectories_version", "policy_version", "group_id"),
)

# An episode's text, for queries. The payload is the record.
turns = sa.Table(
    "rb_turns",
    metadata,
    _link("trajectory_id", "trajectories", primary_key=True),
    sa.Column("turn", sa.Integer, primary_key=True),
    _required("state", Text),
    sa.Column("policy_version", sa.Integer),
    _required("prompt_tokens", sa.Integer),
    _required("completion_tokens", sa.Integer),
    _required("completion", Text),
    sa.Column("observation", Text),
    sa.Column("rewrite", Text),
    sa.Column("reward", Number),
    sa.Column("advantage", Number),  # if it is not simply the trajectory's
)

tool_calls = sa.Table(
    "rb_tool_calls",
    metadata,
    _link("trajectory_id", "trajectories", primary_key=True),
    sa.Column("turn", sa.Integer, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    _required("tool", Text),
    _required("arguments", Text),
    _required("result", Text),
    sa.Column("failure", Text),
    _required("seconds", Number),
)

# Apart from the trajectories, so that scoring and queries never touch the bulk.
payloads = sa.Table(
    "rb_payloads",
    metadata,
    _link("trajectory_id", "trajectories", primary_key=True, autoincrement=False),
    _required("data", sa.LargeBinary),
)

scores = sa.Table(
    "rb_scores",
    metadata,
    _link("trajectory_id", "trajectories", primary_key=True),
    sa.Column("function", Text, primary_key=True),
    sa.Column("version", Text, primary_key=True),
    sa.Column("value", Number),
    sa.Column("error", ErrorText),
    _required("counted", sa.Boolean, default=True),  # false once a rescoring has replaced it
    sa.Column("logged", Json),  # what the function logged about the completion, by name
    sa.Column("by_turn", Json),  # the parts of `value`, if the function gave one for each turn
)

# See `rollbook_storage.queues.teaching`.
teacher_scores = sa.Table(
    "rb_teacher_scores",
    metadata,
    _link("trajectory_id", "trajectories", primary_key=True),
    sa.Column("version", Text, primary_key=True),
    _required("teacher", Text),
    _required("counted", sa.Boolean),  # false once another version has replaced it
    sa.Column("error", ErrorText),
    sa.Column("logprob", Number),  # of all the sampled tokens
    sa.Column("kl", Number),  # the mean of the sampler's log-prob less the teacher's
    sa.Column("token_logprobs", Json),
    sa.Column("top", sa.LargeBinary),  # the likeliest ids, then their log-probs, in 32 bits each
)

# A rollout that an external agent plays. See `rollbook_storage.queues.external`.
episodes = sa.Table(
    "rb_episodes",
    metadata,
    _id(),
    _link("run_id", "runs"),
    _part_of("group_id", "groups", index=True),
    _required("slot", sa.Integer),
    _required("status", Text),
    sa.Column("reason", Text),
    sa.Column("reward", Number),
    _required("patience", Number),  # seconds of silence after which it expires
    sa.Column("expires_at", Number),
    _required("max_turns", sa.Integer),
    sa.Index("rb_episodes_queue", "run_id", "status", "id"),
    sqlite_autoincrement=True,  # an agent may still hold the id of one that was deleted
)

# An episode's requests and replies, until its trajectory is stored.
exchanges = sa.Table(
    "rb_exchanges",
    metadata,
    _part_of("episode_id", "episodes", primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    _required("request", Json),
    sa.Column("reply", Json),
    sa.Column("record", sa.LargeBinary),  # a payload; NULL if the request was refused
    sa.Column("version", sa.Integer),  # the newest that sampled it
    _required("delivered", sa.Boolean),
    sa.Column("draft", Json),  # the reply so far, while one that is streamed is being sampled
)

QUEUE_ORDER = groups.c.status, groups.c.id


def has_status(*statuses: str) -> sa.ColumnElement[bool]:
    """Match groups so that, in `QUEUE_ORDER`, the first few can come only from the queue's index.

    Given an equality, Postgres may read all groups by id instead, in the hope of an early match.
    """
    if len(statuses) > 1:
        return groups.c.status.in_(statuses)
    return groups.c.status.between(statuses[0], statuses[0])


def is_own_step(run_id: int) -> sa.ColumnElement[bool]:
    """Match the steps that a run took itself, and not a branch's copies of its parent's."""
    copied = sa.select(sa.func.coalesce(runs.c.parent_step, 0)).where(runs.c.id == run_id)
    return sa.and_(steps.c.run_id == run_id, steps.c.step > copied.scalar_subquery())
