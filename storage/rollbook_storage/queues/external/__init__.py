"""Episodes that outside programs play. The API and the samplers meet in their rows.

The sampler that leases a group offers an episode for each of its places. An episode's status moves
offered → open → finished, failed or expired; it is dropped if its group no longer needs it. Each
chat request is an exchange, which that sampler answers. The group's trajectories are made from
the exchanges alone, so another sampler can take a group over at any point.
"""

import sqlalchemy as sa

from rollbook_storage.db.columns import Now
from rollbook_storage.db.schema import episodes, exchanges

UNDER_WAY = ("offered", "open")
ExchangeKey = tuple[int, int]  # its episode's id, and its number there


def is_exchange(key: ExchangeKey) -> sa.ColumnElement[bool]:
    return sa.and_(exchanges.c.episode_id == key[0], exchanges.c.number == key[1])


def renewed(episode_id: int) -> sa.Update:
    """Give an open episode its whole time again. This also locks it."""
    update = episodes.update().filter_by(id=episode_id, status="open")
    return update.values(expires_at=Now() + episodes.c.patience)
