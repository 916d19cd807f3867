"""Video frames kept between runs: our own, and those that Time-R1's preprocessing writes."""

import json
import pickle
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from rollbook_core.data.names import TIME_R1_FRAMES
from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import ConfigError, first_line
from rollbook_core.models.vision.videos import Clip, ClipPlan


class FrameCache:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).expanduser()

    def find(self, key: str) -> Clip | None:
        """A damaged entry is a miss, and is then written again."""
        with (
            suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            (self._folder / f"{key}.npz").open("rb") as file,
        ):
            saved = np.load(file)
            width, height = saved["original_size"].tolist()
            return Clip(saved["frames"], tuple(saved["times"].tolist()), (width, height))
        return None

    def add(self, key: str, clip: Clip) -> None:
        partial = self._folder / f"partial-{uuid.uuid4().hex}.npz"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            np.savez(partial, **vars(clip))
            partial.replace(self._folder / f"{key}.npz")
        except OSError as error:
            raise ConfigError(
                f"data.preprocessed_data_path: cannot write in {self._folder}: {error.strerror}."
            ) from None


def read_time_r1(folder: Path, plan: ClipPlan) -> Clip:
    import torch

    try:
        # Tensors only: a pickle could run code.
        [video] = torch.load(folder / TIME_R1_FRAMES, map_location="cpu", weights_only=True)
        fps = float(np.ravel(json.loads((folder / "video_kwargs.json").read_bytes())["fps"])[0])
        frames = video.permute(0, 2, 3, 1).round().clamp(0, 255).to(torch.uint8).numpy()
        times = plan.times(len(frames) / fps)
        return plan.clip((Image.fromarray(frames[int(t * fps + 1e-3)]) for t in times), times)
    except pickle.UnpicklingError:
        raise BadRowError("the cached frames cannot be read", "they are not tensors") from None
    except (
        *(OSError, ValueError, LookupError, TypeError, AttributeError),
        *(RuntimeError, EOFError, ArithmeticError),
    ) as error:
        raise BadRowError("the cached frames cannot be read", first_line(error)) from None
