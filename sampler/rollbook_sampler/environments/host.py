"""The program behind `hosted`: it imports a game's package, and forks for each episode.

Its first message, on the control socket, is null or why the game cannot be played. After that it
is sent one socket for each episode. On that, a line of JSON names a hook and its arguments, and
the line in answer holds the result or a problem. Each process ends when its socket closes.
"""

import gc
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from rollbook_core.errors import RollbookError
from rollbook_core.parsing import replace_surrogates
from rollbook_sampler.environments.games import Game, explained, load

_GRACE_SECONDS = 1  # so that the sampler sees its own deadline pass, and not a process that died
_MAX_PROBLEM_CHARS = 2000


def serve(
    descriptor: int, timeout: float, kind: str, name: str, options: dict[str, object]
) -> None:
    control = socket.socket(fileno=descriptor)
    try:
        make = load(kind, name, options)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - reported to the sampler
        control.sendall(json.dumps(_described(error)).encode())
        return
    gc.freeze()  # or else each fork would copy the pages that the collector touches
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    control.sendall(b"null")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as episode:
            if os.fork() == 0:
                try:
                    control.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _play_in_own_group(episode, make, timeout)
                finally:
                    os._exit(0)


def _play_in_own_group(episode: socket.socket, make: Callable[[], Game], timeout: float) -> None:
    """However the game's process ends, this one then ends all that the game has started."""
    os.setpgid(0, 0)
    if (player := os.fork()) == 0:
        _play(episode, make(), timeout)
        return
    episode.close()
    os.waitpid(player, 0)
    os.killpg(0, signal.SIGKILL)


def _play(episode: socket.socket, game: Game, timeout: float) -> None:
    for line in episode.makefile("rb"):
        hook, *arguments = json.loads(line)
        # With no handler, the signal also ends code that is stuck in C.
        signal.setitimer(signal.ITIMER_REAL, timeout + _GRACE_SECONDS)
        answer = _answer(getattr(game, hook), arguments)
        signal.setitimer(signal.ITIMER_REAL, 0)
        episode.sendall(f"{replace_surrogates(answer)}\n".encode())


def _answer(hook: Callable[..., object], arguments: list[object]) -> str:
    try:
        return json.dumps([hook(*arguments), None], ensure_ascii=False)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - it is the game's code
        verb = "failed:" if isinstance(explained(error), RollbookError) else "raised"
        return json.dumps([None, f"{verb} {_described(error)}"])


def _described(error: BaseException) -> str:
    error = explained(error)
    text = str(error) if isinstance(error, RollbookError) else f"{type(error).__name__}: {error}"
    return text[:_MAX_PROBLEM_CHARS]


if __name__ == "__main__":
    with suppress(ConnectionError):  # the sampler was killed
        serve(*json.loads(sys.argv[1]))
