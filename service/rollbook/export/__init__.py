"""Taking a run's results out of the store.

model.py writes a policy version as a Hugging Face model or a PEFT adapter, with the model card of
card.py. trajectories.py writes the rollouts as JSONL or Parquet. Both write under a temporary name
first, so that an export is either whole or absent.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollbook_core.errors import ConfigError


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at. It becomes `target` only once it is whole."""
    target = target.resolve()
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise ConfigError(f"{target} exists already. Remove it, or choose another name.")
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(target)
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        elif partial.exists():
            partial.unlink()
