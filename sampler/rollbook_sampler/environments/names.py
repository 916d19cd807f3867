"""Which values of `sampler.environment` name another package's environment."""

from pathlib import Path
from urllib.parse import urlsplit

from rollbook_core.named import Named, parse_named
from rollbook_core.net.chat_api.addresses import is_http_url

KINDS = ("openenv", "textarena", "gymnasium")
_OPENENV_OPTIONS = ("action", "observation")


def is_named(environment: str) -> bool:
    return environment.startswith(tuple(f"{kind}:" for kind in KINDS))


def parse_environment(environment: str) -> Named:
    """Raise ValueError for all that is wrong with a name and shows without the package."""
    named = parse_named(environment)
    if named.kind != "openenv":
        return named
    if not is_http_url(named.name):
        raise ValueError("openenv: needs a server's URL, as in openenv:http://127.0.0.1:8000")
    if "@" in (parts := urlsplit(named.name)).netloc or parts.query or parts.fragment:
        raise ValueError("the URL is stored with the run, so it may hold no user or query")
    for key, value in named.options.items():
        if key not in _OPENENV_OPTIONS:
            raise ValueError(f"{key} is unknown. The options are {' and '.join(_OPENENV_OPTIONS)}")
        if not isinstance(value, str):
            raise ValueError(f"{key} must be a field's name, in quotes")
    return named


def without_location(environment: str) -> str:
    """Return what stays the same when a file or a server moves."""
    if environment.startswith("openenv:"):
        return "openenv" + "".join(environment.partition("(")[1:])
    return Path(environment).name


def code_of(environment: str) -> str:
    """Return the part of a name that may point to the user's own code."""
    if environment.startswith("gymnasium:"):
        return parse_named(environment).name
    return without_location(environment) if is_named(environment) else environment
