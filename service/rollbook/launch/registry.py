"""The registry of launchers. The environment chooses one, as it chooses the Ray cluster."""

from rollbook.launch.launcher import Launcher
from rollbook.launch.local_launcher import LocalLauncher
from rollbook.launch.machine import launcher_name
from rollbook.launch.ray_launcher import RayLauncher
from rollbook_core.errors import ConfigError

LAUNCHERS: dict[str, type[Launcher]] = {"ray": RayLauncher, "local": LocalLauncher}


def chosen_launcher() -> type[Launcher]:
    if (name := launcher_name()) not in LAUNCHERS:
        raise ConfigError(f"ROLLBOOK_LAUNCHER is {name!r}. Set it to {' or '.join(LAUNCHERS)}.")
    return LAUNCHERS[name]
