"""From an image or a video to a stored picture. Nothing later decodes or resizes it again."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL.Image import Image

from rollbook_core.data.media import fingerprint
from rollbook_core.data.names import TIME_R1_FRAMES
from rollbook_core.data.rows import BadRowError
from rollbook_core.data.settings import DataSettings
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import Family
from rollbook_core.models.vision.frame_cache import FrameCache, read_time_r1
from rollbook_core.models.vision.images import MAX_IMAGE_BYTES, Frames, Size, decode_image, to_png
from rollbook_core.models.vision.sources import Source
from rollbook_core.models.vision.videos import Clip, ClipPlan, read_clip
from rollbook_core.types import MediaItem, derive_seed

_MAX_ASPECT_RATIO = 200


class Preparer:
    """Its methods raise BadRowError for what cannot be shown."""

    def __init__(self, family: Family, model: ModelSettings, put: Callable[[bytes], str]) -> None:
        """`put` stores a blob and returns its digest."""
        self._family, self._model, self._put = family, model, put

    def source(self, source: Source, data: DataSettings) -> MediaItem:
        if source.kind == "video":
            clip = self._clip(source, data)
            return self._stored(clip.frames, clip.original_size, clip.times)
        with source.open() as file:
            if file.seek(0, os.SEEK_END) > MAX_IMAGE_BYTES:
                raise BadRowError(f"the image file is larger than {MAX_IMAGE_BYTES >> 20} MiB")
            file.seek(0)
            return self.image(decode_image(file.read()))

    def image(self, image: Image) -> MediaItem:
        _refuse_slivers("image", image.size)
        frames = self._family.fit_image(image, self._model.min_pixels, self._model.max_pixels)
        return self._stored(frames, image.size)

    def _clip(self, source: Source, data: DataSettings) -> Clip:
        plan = ClipPlan(data.video_fps, data.video_max_frames, partial(self._frame_size, data))
        if source.cached and Path(source.cached, TIME_R1_FRAMES).is_file():
            return read_time_r1(Path(source.cached), plan)
        cache = FrameCache(data.preprocessed_data_path) if data.preprocessed_data_path else None
        with source.open() as file:
            if cache is None:
                return read_clip(file, source.start, source.end, plan)
            budget = data.video_total_pixels, data.video_min_pixels, self._family.least_pixels
            timing = source.start, source.end, plan.fps, plan.max_frames
            key = f"{fingerprint(source.reference)[:32]}-{derive_seed(budget, timing):016x}"
            if (clip := cache.find(key)) is None:
                cache.add(key, clip := read_clip(file, source.start, source.end, plan))
            return clip

    def _frame_size(self, data: DataSettings, size: Size, frames: int) -> Size:
        _refuse_slivers("video", size)
        return self._family.frame_size(size, frames, data.video_total_pixels, data.video_min_pixels)

    def _stored(self, frames: Frames, original: Size, times: tuple[float, ...] = ()) -> MediaItem:
        token_id = self._family.token_id(video=bool(times))
        size = frames.shape[2], frames.shape[1]
        return MediaItem(self._put(to_png(frames)), size, original, token_id, times)


def _refuse_slivers(kind: str, size: Size) -> None:
    if max(size) > _MAX_ASPECT_RATIO * min(size):
        reason = f"one side of the {kind} is over {_MAX_ASPECT_RATIO} times the other"
        raise BadRowError(reason, f"{size[0]} by {size[1]}")
