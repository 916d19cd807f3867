"""Keeping keys, and values read from the environment, out of what is stored or printed.

Settings are masked by their shape, with `without_keys`. Free text, such as an error that quotes a
key, is masked by value: whoever reads a config calls `remember_*`, and `hide` then finds those
values for the rest of the process's life.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
_SHORTEST_SECRET = 6  # a dummy such as "x" or "none" is no secret, and hiding it garbles text
_KEY_NAME = re.compile(
    r"(?:api|access|secret|private|auth|account|subscription)_?keys?(?:_id)?$"
    r"|(?:^|(?:api|access|auth|bearer|refresh|session|hf|hub)_?)token$"
    r"|(?:secret|passw(?:or)?d|passphrase|authorization|credential|cookie)s?$"
)
# These also name columns and special tokens, as `answer_key` and `eos_token` do.
_AMBIGUOUS_NAME = re.compile(r"(?:key|token)$|(?:^|_)(?:keys|auth|pass|pwd|pat|sig|signature)$")
_WORDS = re.compile(r"[A-Za-z]{1,15}(?:[_. ][A-Za-z]{1,15})*_?\d?|[-+.\deE]{1,11}")
_WORD_OR_NUMBER = re.compile(r"[A-Za-z]{1,11}|[-+.\d]{1,11}(?:[eE][-+]?\d+)?")
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=/%-]+|[\w+=.-]{20,}")
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)([^/\s]+)(?=@)")
_PARAMETER = re.compile(r"((?:^|[?&;\s])-{0,2}([\w-]+)=)([^&;\s{][^&;\s]*)")
_BEARER = re.compile(r"(^(?:authorization: *)?(?:bearer|basic) +)([\w.~+/=-]{8,})$", re.IGNORECASE)

_replacements: dict[str, str] = {}  # for every spelling of every value to hide
_keys_from_environment: set[str] = set()


def is_key(name: str, value: str) -> bool:
    """Whether a setting, variable or header of this name and value is a credential."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    if not value.strip("*") or (name.endswith("token") and re.fullmatch(r"<.*>|\[.*\]", value)):
        return False
    if _KEY_NAME.search(name):
        return True
    value = value.strip(" \n:#*=>")  # a cue such as "Final answer: " is no key
    is_random = len(value) >= _SHORTEST_SECRET and not _WORDS.fullmatch(value)
    return is_random and bool(_AMBIGUOUS_NAME.search(name))


def without_keys(value: Any, name: str = "") -> Any:
    """Return settings with their keys masked, so that they are equal whichever key is in use."""
    return _mask(value, name, [])


def remember_keys(value: object, name: str = "") -> None:
    """Have `hide` mask the keys that these settings hold."""
    found: list[str] = []
    _mask(value, name, found)
    for key in found:
        _remember(key, MASK)


def remember_secret(value: str) -> None:
    _remember(value, MASK)


def remember_variable(name: str, value: str) -> None:
    """Have `hide` put `${name}` for a value that was read from the environment.

    A short word or number would be found in unrelated text, and a path that exists is needed by
    whoever reads the message, so these are hidden only if the name says that they are keys.
    """
    value = value.strip()
    remember_keys(value, name)
    if is_key(name, value):
        if len(value) >= _SHORTEST_SECRET:
            _keys_from_environment.add(value)
    elif not (_WORD_OR_NUMBER.fullmatch(value) or os.path.exists(os.path.expanduser(value))):
        _remember(value, f"${{{name}}}")


def hide(text: str) -> str:
    """Mask every remembered value in a text."""
    for spelling in sorted(_replacements, key=len, reverse=True):
        text = text.replace(spelling, _replacements[spelling])
    return text


def hide_keys(text: str) -> str:
    """Mask keys and what looks like one, but leave the addresses and names that a model needs."""
    for spelling in sorted(_replacements, key=len, reverse=True):
        if _replacements[spelling] == MASK or _OPAQUE.fullmatch(spelling):
            text = text.replace(spelling, _replacements[spelling])
    return text


def known_secrets() -> dict[str, str]:
    """Return what a child process needs to `adopt_secrets`."""
    return dict(_replacements)


def adopt_secrets(known: dict[str, str]) -> None:
    _replacements.update(known)


def forget_secrets() -> None:
    _replacements.clear()
    _keys_from_environment.clear()


@contextmanager
def hidden_in_output() -> Iterator[None]:
    """Apply `hide` to whatever Python code prints or logs meanwhile."""
    stdout, stderr = (cast(TextIO, _HidingStream(each)) for each in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _HidingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(hide(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def _remember(value: str, replacement: str) -> None:
    if len(value := value.strip()) >= _SHORTEST_SECRET:
        in_urls = (quote(value, safe="", errors="replace"), quote_plus(value, errors="replace"))
        for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1], *in_urls):
            if _replacements.get(spelling) != MASK:
                _replacements[spelling] = replacement


def _mask(value: object, name: str, found: list[str]) -> object:
    if isinstance(value, dict):
        is_all_secret = is_key(name, "x")  # as under `credentials`
        return {
            key: _mask(each, name if is_all_secret else str(key), found)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        # On a command line, a flag names the value after it.
        flags = [each if str(each).startswith("--") else name for each in (name, *value)]
        return [_mask(each, flag, found) for flag, each in zip(flags, value, strict=False)]
    if isinstance(value, bool) or not isinstance(value, str | int):
        return value
    masked = _mask_in_text(str(value), found)
    if is_key(name, str(value)):
        found.append(str(value))
        return MASK
    return masked if isinstance(value, str) else value


def _mask_in_text(text: str, found: list[str]) -> str:
    def masked(before: str, key: str) -> str:
        if not key.strip("*"):
            return before + key
        # The password `postgres` would be found in much that is no secret.
        found.extend(each for each in (key, unquote(key)) if not _WORD_OR_NUMBER.fullmatch(each))
        return before + MASK

    text = _URL_PASSWORD.sub(lambda m: masked(m[1], m[2]), text)
    text = _PARAMETER.sub(lambda m: masked(m[1], m[3]) if is_key(m[2], m[3]) else m[0], text)
    text = _BEARER.sub(lambda m: m[0] if _WORDS.fullmatch(m[2]) else masked(m[1], m[2]), text)
    for key in sorted(_keys_from_environment, key=len, reverse=True):
        text = text.replace(key, MASK)
    return text
