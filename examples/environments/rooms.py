"""A game in which most moves pay nothing, for comparing credit by turn with credit by episode."""

DOORS = "LRRLRL"  # of each room, the one that leads on. The other leads back
MOVES = 12


class Rooms:
    """The model is told only which room it is in, as a digit, and replies with a door."""

    def reset(self) -> str:
        self._room = self._moves = 0
        return "0"

    def step(self, reply: str) -> tuple[str, float, bool]:
        self._moves += 1
        self._room = max(self._room + (1 if reply.strip() == DOORS[self._room] else -1), 0)
        is_out = self._room == len(DOORS)
        return str(self._room), 1.0 if is_out else -0.02, is_out or self._moves == MOVES
