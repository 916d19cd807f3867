"""The agent's side of an external episode: opening it, asking for replies and ending it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import ConflictError, DataError, GoneError, NotFoundError
from rollbook_core.types import Task
from rollbook_storage.db.columns import JsonObject, Now, storable
from rollbook_storage.db.schema import (
    BEING_SAMPLED,
    episodes,
    exchanges,
    groups,
    runs,
    tasks,
    workers,
)
from rollbook_storage.queues.external import UNDER_WAY, ExchangeKey, extend_timeout, is_exchange
from rollbook_storage.queues.tasks import TASK_COLUMNS, task_from
from rollbook_storage.store import Run

_ENDED_RUN = ("stopping", "stopped", "finished", "failed")


class _RunEndedError(GoneError):
    pass


@dataclass(frozen=True)
class EpisodeState:
    episode_id: int
    group_id: int
    task_id: int
    split: str
    status: str
    reason: str | None
    reward: float | None
    timeout: float
    max_turns: int


@dataclass(frozen=True)
class Arrivals:
    """What the agents that are waiting in the API can now get."""

    offered: int  # episodes
    answered: set[ExchangeKey]
    drafts: dict[ExchangeKey, JsonObject]


def open_episode(run: Run) -> tuple[EpisodeState, Task] | None:
    """Take the oldest episode on offer, so that groups are finished one after another."""
    with run.read() as db:  # a read takes no write lock
        _refuse_ended_run(db, run)
        if db.scalar(_offered(run).limit(1)) is None:
            return None
    with run.change() as db:
        oldest = _offered(run).order_by(episodes.c.group_id, episodes.c.id).limit(1)
        if (episode_id := db.scalar(oldest.with_for_update(of=episodes, skip_locked=True))) is None:
            return None
        db.execute(episodes.update().filter_by(id=episode_id).values(status="open"))
        db.execute(extend_timeout(episode_id))
        state = _state(db, run, episode_id)
        task = db.execute(sa.select(*TASK_COLUMNS).where(tasks.c.id == state.task_id)).one()
    return state, task_from(task)


def find_episode(run: Run, episode_id: int) -> EpisodeState:
    with run.read() as db:
        return _state(db, run, episode_id)


def keep_alive(run: Run, episode_id: int) -> EpisodeState:
    with _dropping_if_run_ended(run, episode_id), run.write() as db:
        return _keep_open(db, run, episode_id)


def submit_request(run: Run, episode_id: int, request: JsonObject) -> ExchangeKey:
    """Queue a request for a reply. A repeat of one whose reply was never handed over joins it."""
    theirs = exchanges.c.episode_id == episode_id
    with _dropping_if_run_ended(run, episode_id), run.change() as db:
        state = _keep_open(db, run, episode_id)
        same = theirs, ~exchanges.c.delivered, exchanges.c.request == request
        if number := db.scalar(sa.select(exchanges.c.number).where(*same)):
            return episode_id, number
        was_refused = exchanges.c.reply.is_not(None) & exchanges.c.record.is_(None)
        counts = sa.select(sa.func.max(exchanges.c.number), sa.func.count().filter(~was_refused))
        last, turns = db.execute(counts.where(theirs)).one()
        if turns >= state.max_turns:
            raise DataError(f"The episode has had its {turns} turns (sampler.max_turns). End it.")
        number = (last or 0) + 1
        values = {"episode_id": episode_id, "number": number, "delivered": False}
        db.execute(exchanges.insert().values(**values, request=request))
    return episode_id, number


def take_reply(
    run: Run, key: ExchangeKey, check: Callable[[JsonObject], None] = lambda _: None
) -> JsonObject | None:
    """Return the reply if it has come, and unless `check` raises note that the agent has it."""
    with _dropping_if_run_ended(run, key[0]), run.read() as db:
        _refuse_ended(db, run, _state(db, run, key[0]))
        reply: JsonObject | None = db.scalar(sa.select(exchanges.c.reply).where(is_exchange(key)))
    if reply is not None:
        check(reply)
        with _dropping_if_run_ended(run, key[0]), run.write() as db:
            _keep_open(db, run, key[0])
            db.execute(exchanges.update().where(is_exchange(key)).values(delivered=True))
    return reply


def seen_exchange(run: Run, key: ExchangeKey) -> tuple[JsonObject, JsonObject] | None:
    """Return an earlier request and its reply, if the agent has been given that."""
    seen = is_exchange(key), exchanges.c.delivered, exchanges.c.record.is_not(None)
    with run.read() as db:
        _refuse_ended(db, run, _state(db, run, key[0]))
        row = db.execute(sa.select(exchanges.c.request, exchanges.c.reply).where(*seen)).first()
    return (row.request, row.reply) if row else None


def end_episode(run: Run, episode_id: int, reward: float | None, error: str | None) -> EpisodeState:
    """Finish an episode, or with an error give it up. The same ending may be sent again."""
    ending = {"status": "failed" if error else "finished", "reward": reward}
    ending["reason"] = error and storable(error)
    mine = episodes.update().filter_by(id=episode_id)
    with _dropping_if_run_ended(run, episode_id), run.change() as db:
        db.execute(extend_timeout(episode_id))
        state = _state(db, run, episode_id)
        if all(getattr(state, name) == value for name, value in ending.items()):
            return state
        _refuse_ended(db, run, state)
        seen = exchanges.c.delivered, exchanges.c.record.is_not(None)
        has_reply = sa.exists().where(exchanges.c.episode_id == episode_id, *seen)
        if not error and not db.scalar(sa.select(has_reply)):
            raise ConflictError("The policy has not replied in this episode. Send `error` instead.")
        db.execute(mine.values(**ending))
        return _state(db, run, episode_id)


def poll(run: Run, asked: Collection[ExchangeKey]) -> Arrivals:
    key = exchanges.c.episode_id, exchanges.c.number
    news = sa.select(*key, exchanges.c.reply.is_not(None), exchanges.c.draft)
    with run.read() as db:
        offered = db.execute(_offered(run).with_only_columns(sa.func.count())).scalar_one()
        rows = db.execute(news.where(sa.tuple_(*key).in_(asked))).all() if asked else []
    answered = {(i, n) for i, n, is_answered, _ in rows if is_answered}
    return Arrivals(offered, answered, {(i, n): draft for i, n, _, draft in rows if draft})


def _offered(run: Run) -> sa.Select[int]:
    return (
        sa.select(episodes.c.id)
        .select_from(episodes.join(groups).join(runs, runs.c.id == episodes.c.run_id))
        .where(episodes.c.run_id == run.id, episodes.c.status == "offered")
        .where(groups.c.status == "sampling", runs.c.status == "running")
    )


@contextmanager
def _dropping_if_run_ended(run: Run, episode_id: int) -> Iterator[None]:
    """Drop an episode once its agent is told that the run is over.

    A resumed run then offers another, rather than wait for an agent that has left.
    """
    try:
        yield
    except _RunEndedError:
        left = episodes.update().filter_by(id=episode_id, status="open")
        with run.write() as db:
            db.execute(left.values(status="dropped", reason="interrupted"))
        raise


def _keep_open(db: Connection, run: Run, episode_id: int) -> EpisodeState:
    db.execute(extend_timeout(episode_id))
    _refuse_ended(db, run, state := _state(db, run, episode_id))
    return state


def _state(db: Connection, run: Run, episode_id: int) -> EpisodeState:
    theirs = groups.c.status.label("group_status"), groups.c.reason.label("group_reason")
    query = sa.select(episodes, groups.c.task_id, groups.c.eval_id, *theirs).join(groups)
    row = db.execute(query.where(episodes.c.run_id == run.id, episodes.c.id == episode_id)).first()
    if row is None:
        raise NotFoundError(f"Run {run.name} has no episode {episode_id}.")
    is_orphan = row.status in UNDER_WAY and row.group_status not in BEING_SAMPLED
    status, reason = ("dropped", row.group_reason) if is_orphan else (row.status, row.reason)
    place = row.id, row.group_id, row.task_id, "eval" if row.eval_id else "train"
    return EpisodeState(*place, status, reason, row.reward, row.patience, row.max_turns)


def _refuse_ended(db: Connection, run: Run, state: EpisodeState) -> None:
    if state.status == "offered":
        raise NotFoundError(f"Episode {state.episode_id} has not been opened.")
    if state.status != "open":
        why = f" ({state.reason})" if state.reason else ""
        raise GoneError(f"Episode {state.episode_id} is over: {state.status}{why}.")
    _refuse_ended_run(db, run)


def _refuse_ended_run(db: Connection, run: Run) -> None:
    """A run that is being resumed has its old status for a while, but it has a driver."""
    has_driver = sa.exists().where(workers.c.id == runs.c.driver_id, workers.c.expires_at > Now())
    status = db.scalar(sa.select(runs.c.status).where(runs.c.id == run.id, ~has_driver))
    if status in _ENDED_RUN:
        raise _RunEndedError(f"Run {run.name} is {status}.")
