"""Where the learner's ranks find each other. The driver imports this, so it does not import torch.

On one machine they meet in a file. Torch's TCP store would ask the DNS server for the name of
::ffff:127.0.0.1, which is traffic to the outside, and a long wait where no server answers.
"""

import os
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

Place = Path | tuple[str, int]  # a file, or the address at which rank 0 listens


@dataclass(frozen=True)
class Rendezvous:
    place: Place
    rank: int
    listener: socket.socket | None = None  # rank 0's, at that address


def new_meeting_file() -> Path:
    descriptor, name = tempfile.mkstemp(prefix="rollbook-ranks-")
    os.close(descriptor)
    return Path(name)
