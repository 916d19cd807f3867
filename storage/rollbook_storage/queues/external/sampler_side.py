"""The sampler's side of external episodes: offering them, answering them and reading them back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import Trajectory
from rollbook_storage import trajectory_format
from rollbook_storage.db.columns import JsonObject, Now
from rollbook_storage.db.schema import BEING_SAMPLED, episodes, exchanges, groups, versions
from rollbook_storage.queues.external import UNDER_WAY, ExchangeKey, extend_timeout, is_exchange
from rollbook_storage.queues.leases import Lease
from rollbook_storage.store import Run

_IS_UNANSWERED = exchanges.c.reply.is_(None)
# An agent that is waiting for a reply is not the one that is late.
_HAS_TIMED_OUT = sa.and_(
    episodes.c.status == "open",
    episodes.c.expires_at < Now(),
    ~sa.exists().where(exchanges.c.episode_id == episodes.c.id, _IS_UNANSWERED),
)


@dataclass(frozen=True)
class Exchange:
    """A request, the reply as the agent gets it, and that reply's ids and log-probs."""

    request: JsonObject
    reply: JsonObject
    record: Trajectory
    delivered: bool


@dataclass(frozen=True)
class Transcript:
    """How an episode ended, and its answered requests in order."""

    status: str
    reason: str | None
    reward: float | None
    exchanges: list[Exchange]


@dataclass(frozen=True)
class PendingWork:
    """What a sampler has to do for its episodes."""

    held: set[Lease]  # those of its leases that it still has
    under_way: set[int]  # the episodes that are offered or open
    unanswered: list[ExchangeKey]


class EpisodeHost:
    """Hosts the episodes of the groups that a sampler has leased."""

    def __init__(self, run: Run, timeout: float, max_turns: int) -> None:
        self._run, self._limits = run, {"patience": timeout, "max_turns": max_turns}

    def offer(self, lease: Lease, slots: range) -> list[int]:
        """Return each slot's episode, adopting an earlier holder's; none if the lease is lost."""
        of_group = episodes.c.group_id == lease.group_id
        with self._run.change() as db:
            self._run.lock(db)
            if not self._held(db, [lease]):
                return []
            self._drop_rolled_back(db, lease)
            # Their time ran out while no sampler had them, as in a stopped run: no agent's failure.
            timed_out = episodes.update().where(of_group, _HAS_TIMED_OUT)
            db.execute(timed_out.values(status="dropped", reason="interrupted"))
            existing = sa.select(episodes.c.slot, episodes.c.id)
            existing = existing.where(of_group, episodes.c.status != "dropped")
            ids = {row.slot: row.id for row in db.execute(existing)}
            if missing := [{"slot": slot} for slot in slots if slot not in ids]:
                place = {"run_id": self._run.id, "group_id": lease.group_id, "status": "offered"}
                db.execute(episodes.insert().values(**place, **self._limits), missing)
                ids = {row.slot: row.id for row in db.execute(existing)}
        return [ids[slot] for slot in slots]

    def poll(self, leases: Collection[Lease]) -> PendingWork:
        """Expire the episodes whose agents fell silent, and return what there is to do."""
        mine = episodes.c.run_id == self._run.id
        is_open = episodes.c.status == "open"
        # Only of these groups: the others' episodes are for whoever takes them over to expire.
        leased = episodes.c.group_id.in_([lease.group_id for lease in leases])
        timed_out = mine, leased, _HAS_TIMED_OUT
        unanswered = sa.select(*exchanges.c["episode_id", "number"]).join(episodes)
        under_way = sa.select(episodes.c.id).where(mine, episodes.c.status.in_(UNDER_WAY))
        with self._run.read() as db:
            has_timed_out = db.scalar(sa.select(sa.exists().where(*timed_out)))
            pending = PendingWork(
                self._held(db, leases),
                set(db.scalars(under_way)),
                [(i, n) for i, n in db.execute(unanswered.where(mine, is_open, _IS_UNANSWERED))],
            )
        if has_timed_out:
            why = "nothing came from the agent within sampler.episode_timeout"
            with self._run.change() as db:
                db.execute(episodes.update().where(*timed_out).values(status="expired", reason=why))
        return pending

    def request(self, key: ExchangeKey) -> JsonObject | None:
        """Return a request that is still to be answered."""
        query = sa.select(exchanges.c.request).where(is_exchange(key), _IS_UNANSWERED)
        with self._run.read() as db:
            request: JsonObject | None = db.scalar(query)
        return request

    def store_drafts(self, drafts: Mapping[ExchangeKey, JsonObject]) -> None:
        """Show agents the start of their replies. Nothing is ever trained on a draft."""
        with self._run.write() as db:  # which wakes no worker: the API polls while it streams
            self._run.lock(db)  # or it could deadlock with `sweep`, which also takes many rows
            for key, draft in drafts.items():
                update = exchanges.update().where(is_exchange(key), _IS_UNANSWERED)
                db.execute(update.values(draft=draft))

    def answer(
        self, lease: Lease, key: ExchangeKey, reply: JsonObject, record: Trajectory | None
    ) -> None:
        """Store a reply, or without a record a refusal, if the lease and the episode stand."""
        values: dict[str, object] = {"reply": reply, "draft": None}
        if record:
            values |= {"record": trajectory_format.encode(record), "version": max(record.versions)}
        with self._run.change() as db:
            self._run.lock(db)  # against a rollback, which must see this reply or refuse it
            if self._held(db, [lease]) and db.execute(extend_timeout(key[0])).rowcount:
                db.execute(exchanges.update().where(is_exchange(key), _IS_UNANSWERED), values)

    def transcript(self, episode_id: int) -> Transcript:
        ending = sa.select(*episodes.c["status", "reason", "reward"]).filter_by(id=episode_id)
        sampled = sa.select(exchanges).filter_by(episode_id=episode_id)
        sampled = sampled.where(exchanges.c.record.is_not(None)).order_by(exchanges.c.number)
        with self._run.read() as db:
            row, made = db.execute(ending).one(), db.execute(sampled).all()
        whole = [
            Exchange(e.request, e.reply, trajectory_format.decode(e.record), e.delivered)
            for e in made
        ]
        return Transcript(row.status, row.reason, row.reward, whole)

    def sweep(self) -> None:
        """Close the episodes of groups that have ended, and forget what trajectories now hold."""
        its_group = groups.c.id == episodes.c.group_id
        is_over = sa.exists().where(its_group, groups.c.status.not_in(BEING_SAMPLED))
        mine = episodes.c.run_id == self._run.id
        why = sa.select(groups.c.reason).where(its_group).scalar_subquery()
        left = episodes.update().where(mine, episodes.c.status.in_(UNDER_WAY), is_over)
        spent = sa.exists().where(episodes.c.id == exchanges.c.episode_id, mine, is_over)
        with self._run.write() as db:
            self._run.lock(db)
            db.execute(left.values(status="dropped", reason=why))
            db.execute(exchanges.delete().where(spent))

    def _held(self, db: Connection, leases: Collection[Lease]) -> set[Lease]:
        ids = [lease.group_id for lease in leases]
        leased = sa.select(groups.c.id, groups.c.fence).filter_by(status="sampling")
        current = {Lease(*row) for row in db.execute(leased.where(groups.c.id.in_(ids)))}
        return current.intersection(leases)

    def _drop_rolled_back(self, db: Connection, lease: Lease) -> None:
        """Drop the episodes in which a version has replied that the run's history no longer has."""
        lost = sa.select(versions.c.version).filter_by(run_id=self._run.id, abandoned=True)
        theirs = exchanges.c.episode_id == episodes.c.id
        tainted = sa.exists().where(theirs, exchanges.c.version.in_(lost))
        update = episodes.update().where(episodes.c.group_id == lease.group_id, tainted)
        db.execute(update.values(status="dropped", reason="rolled_back"))
