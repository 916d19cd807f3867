"""External episodes: rollouts that users' own agents play, by calling the API as a chat model.

The API and the samplers never call each other, and meet in two tables. The sampler that leases a
group offers an episode for each of its rollouts. An agent opens one, and each of its chat requests
becomes an exchange, which that sampler answers. The agent then ends the episode with a reward or an
error, or falls silent until it expires:

    offered → open → finished, failed or expired      (dropped, if its group no longer needs it)

An exchange keeps the reply's token ids and log-probs. The group's trajectories are made from the
exchanges alone, so another sampler can take a group over at any point, and the agent notices only a
delay. `sampler_side` is the sampler's side of this, and `agent_side` the agent's.
"""

import sqlalchemy as sa

from rollbook_storage.db.columns import Now
from rollbook_storage.db.schema import episodes, exchanges

UNDER_WAY = ("offered", "open")
ExchangeKey = tuple[int, int]  # its episode's id, and its number there


def is_exchange(key: ExchangeKey) -> sa.ColumnElement[bool]:
    return sa.and_(exchanges.c.episode_id == key[0], exchanges.c.number == key[1])


def extend_timeout(episode_id: int) -> sa.Update:
    """Return the update that restarts an open episode's timeout. It also locks the episode."""
    update = episodes.update().filter_by(id=episode_id, status="open")
    return update.values(expires_at=Now() + episodes.c.patience)
