"""How the learner's ranks find each other."""

import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class Rendezvous:
    """Rank 0 listens at this address."""

    host: str
    port: int
    rank: int
    listener: socket.socket | None = None
