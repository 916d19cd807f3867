"""Taking evenly timed frames from a video. Frames are chosen by time, so any frame rate will do."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.video import VideoFrame, VideoStream
from PIL import Image

from rollbook_core.data.rows import BadRowError
from rollbook_core.models.vision.images import MAX_PIXELS, Frames, Size, refuse_oversized, resized

# Named, because a playlist would make FFmpeg open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf,gif"}
_FEWEST_FRAMES = 4
_UNREADABLE = "the video cannot be read"
_DAMAGED = "it is damaged or cut short"
_SECONDS_OF_SLACK = 1


@dataclass(frozen=True)
class Clip:
    frames: Frames
    times: tuple[float, ...]  # from the start of the crop
    original_size: Size


@dataclass(frozen=True)
class ClipPlan:
    fps: float
    max_frames: int
    size_for: Callable[[Size, int], Size]  # from the original size and the number of frames

    def times(self, duration: float) -> tuple[float, ...]:
        # An even number, as Qwen's encoders read frames in pairs.
        count = min(max(int(duration * self.fps + 1e-6), _FEWEST_FRAMES), self.max_frames) // 2 * 2
        return tuple(round(duration * number / count, 6) for number in range(count))

    def clip(self, images: Iterator[Image.Image], times: tuple[float, ...]) -> Clip:
        first = next(images)
        width, height = size = self.size_for(first.size, len(times))
        if width * height * len(times) > MAX_PIXELS:
            detail = f"{len(times)} frames of {width} by {height}. Lower data.video_max_frames"
            raise BadRowError(f"the video's frames have more than {MAX_PIXELS:,} pixels", detail)
        frames = [resized(first, size), *(resized(image, size) for image in images)]
        return Clip(np.stack(frames), times, first.size)


def read_clip(file: BinaryIO, start: float | None, end: float | None, plan: ClipPlan) -> Clip:
    try:
        with av.open(file, "r", options=_CONTAINERS, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise BadRowError(_UNREADABLE, "it has no video track")
            stream = container.streams.video[0]
            refuse_oversized("video", (stream.width, stream.height))
            zero, duration = _extent(container, stream)
            start, end = max(start or 0, 0), min(duration if end is None else end, duration)
            if start >= end:
                detail = f"it starts at {start:g} s, and the video lasts {duration:g} s"
                raise BadRowError("the crop is outside the video", detail)
            times = plan.times(end - start)
            frames = _on_display(container, stream, [zero + start + time for time in times])
            return plan.clip((_as_shown(frame, stream) for frame in frames), times)
    except av.FFmpegError as error:
        raise BadRowError(_UNREADABLE, str(error.strerror)) from None


def _extent(container: InputContainer, stream: VideoStream) -> tuple[float, float]:
    """Return the time at which a player starts, and how long the frames last from then.

    The end comes from the packets: headers often lie.
    """
    first, last, end_of_all = math.inf, -math.inf, 0.0
    for packet in container.demux():
        is_frame = packet.stream_index == stream.index
        if is_frame and packet.is_corrupt:
            raise BadRowError(_UNREADABLE, _DAMAGED)
        tick = packet.dts if packet.pts is None else packet.pts
        if tick is None or packet.is_discard:
            continue
        end = float((tick + (packet.duration or 0)) * packet.time_base)
        end_of_all = max(end_of_all, end)
        if is_frame:
            first, last = min(first, float(tick * packet.time_base)), max(last, end)
    if first > last or _is_cut_short(container, stream, end_of_all):
        raise BadRowError(_UNREADABLE, _DAMAGED)
    zero = min(first, max(0, (container.start_time or 0) / av.time_base))  # sound may come first
    return zero, last - zero


def _is_cut_short(container: InputContainer, stream: VideoStream, end: float) -> bool:
    kind = container.format.name
    if "mp4" in kind:
        size = container.size
        assert size is not None
        return any(entry.pos + entry.size > size for entry in stream.index_entries)
    if kind == "avi":
        assert stream.time_base is not None
        return bool(end < stream.frames * stream.time_base - _SECONDS_OF_SLACK)
    declared = (container.duration or 0) / av.time_base
    return "matroska" in kind and end < declared - _SECONDS_OF_SLACK


def _on_display(
    container: InputContainer, stream: VideoStream, times: list[float]
) -> Iterator[VideoFrame]:
    """Yield the frame that a player shows at each of these ascending times."""
    shown, waiting = None, times[::-1]
    for frame in _decode_from(container, stream, times[0]):
        while shown is not None and waiting and waiting[-1] < frame.time - 1e-4:
            waiting.pop()
            yield shown
        if not waiting:
            return
        shown = frame
    if shown is None:
        raise BadRowError(_UNREADABLE, "it has no frames")
    yield from [shown] * len(waiting)


def _decode_from(
    container: InputContainer, stream: VideoStream, time: float
) -> Iterator[VideoFrame]:
    """Yield frames from one at or before `time`. In some containers a seek lands past it."""
    assert stream.time_base is not None
    for target in (time, time - 10, -10):
        container.seek(int(target / stream.time_base), stream=stream)
        frames = (frame for frame in container.decode(stream) if frame.time is not None)
        first = next(frames, None)
        if first is not None and (first.time <= time + 1e-4 or target < 0):
            yield first
            yield from frames
            return


def _as_shown(frame: VideoFrame, stream: VideoStream) -> Image.Image:
    """Apply the shape of its pixels, and the rotation with which phones record."""
    width = round(frame.width * (stream.sample_aspect_ratio or 1))
    refuse_oversized("video", (width, frame.height))
    image: Image.Image = frame.to_image(width=width, height=frame.height)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
