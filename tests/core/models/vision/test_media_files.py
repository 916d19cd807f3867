"""Images and videos as cameras and editors save them, and as they get damaged."""

import io
import json
import struct
import zlib
from contextlib import suppress

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from rollbook_core.data.media import fingerprint
from rollbook_core.data.rows import BadRowError
from rollbook_core.models.vision import preparer
from rollbook_core.models.vision.images import decode_image
from tests.support.vision import Studio, encoded, film, noise

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)
STEADY = np.arange(24) / 2


@pytest.fixture(scope="module")
def studio(tiny_vlm):
    return Studio(tiny_vlm())


def shown(studio, clip):
    """Return the number of the video's frame that each of a clip's frames is."""
    return [round(frame.mean() / 10) for frame in studio.frames(clip)]


def solid(mode, colour):
    return Image.new(mode, (8, 6), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        pytest.param(encoded(solid("L", 128)), GREY, id="grey"),
        pytest.param(encoded(solid("I;16", 128 * 257)), GREY, id="16-bit grey"),
        pytest.param(encoded(solid("1", 1)), WHITE, id="bilevel"),
        pytest.param(encoded(solid("RGB", RED).quantize()), RED, id="palette"),
        pytest.param(encoded(solid("RGB", RED).quantize(), transparency=0), WHITE, id="keyed"),
        pytest.param(encoded(solid("CMYK", (0, 255, 255, 0)), "JPEG"), RED, id="CMYK"),
        pytest.param(encoded(solid("RGBA", (0, 0, 0, 0))), WHITE, id="transparent"),
        pytest.param(encoded(solid("LA", (0, 127))), GREY, id="translucent"),
        *(
            pytest.param(encoded(solid("RGB", RED), kind), RED, id=kind)
            for kind in ("GIF", "WEBP", "BMP", "TIFF")
        ),
    ],
)
def test_every_colour_mode_reads_as_it_looks(data, colour):
    image = decode_image(data)
    assert (image.mode, image.size) == ("RGB", (8, 6))
    np.testing.assert_allclose(image.getpixel((4, 3)), colour, atol=3)


def test_exif_rotation_is_applied():
    lying, exif = noise(8, 6), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright = decode_image(encoded(lying, exif=exif))
    assert np.array_equal(upright, np.rot90(lying, -1))


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
def test_every_orientation_is_applied_as_pillow_does(kind):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        data = encoded(noise(8, 6), kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert np.array_equal(decode_image(data), expected)


def test_a_damaged_exif_tag_does_not_cost_the_image():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Make", 0x011A: 72.0})
    data, sizes = encoded(noise(8, 6), "JPEG", exif=exif), []
    start = data.index(b"Exif") + 6
    for place in range(start, start + len(exif.tobytes()) - 6):
        for byte in (1, 2, 5, 7):
            with suppress(BadRowError):
                sizes.append(decode_image(data[:place] + bytes([byte]) + data[place + 1 :]).size)
    assert sizes.count((6, 8)) > 150


@pytest.mark.parametrize("mode", ["F", "I"])
def test_an_image_that_would_come_out_black_is_refused(mode):
    with pytest.raises(BadRowError, match="no fixed white"):
        decode_image(encoded(solid(mode, 1), "TIFF"))


@pytest.mark.parametrize(("size", "changed"), [(10 * 2**20, 1), (40 * 2**20, 2**18)])
def test_files_that_differ_only_in_the_middle_are_told_apart(tmp_path, size, changed):
    for name in "ab":
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
            file.seek(size // 2 + 99)
            file.write(name.encode() * changed)
    assert fingerprint(str(tmp_path / "a")) != fingerprint(str(tmp_path / "b"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@given(share=st.floats(0, 0.9))
def test_an_image_cut_short_is_refused(kind, share):
    data = encoded(noise(64, 64), kind)
    with pytest.raises(BadRowError, match="cannot be read"):
        decode_image(data[: int(len(data) * share)])


@pytest.mark.parametrize("side", [9000, 60000])
def test_an_oversized_image_is_refused_from_its_header(side):
    data = bytearray(encoded(solid("L", 0)))
    data[16:24] = side.to_bytes(4) * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    with pytest.raises(BadRowError, match="more than 64,000,000 pixels"):
        decode_image(bytes(data))


def test_a_sliver_is_refused(studio):
    with pytest.raises(BadRowError, match="over 200 times the other: 900 by 4"):
        studio.image(900, 4)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "mpeg4"), ("a.webm", "libvpx"), ("a.ts", "mpeg2video")],
)
def test_frames_are_taken_by_time_and_cropped(studio, tmp_path, name, codec):
    path = film(tmp_path / name, STEADY, codec=codec)
    clip = studio.video(path, 7, 11, video_fps=1)
    assert clip.times == (0, 1, 2, 3)
    assert shown(studio, clip) == [14, 16, 18, 20]


def test_a_variable_frame_rate_shows_what_a_player_would(studio, tmp_path):
    # A burst, a long still and a burst: by frame number, the still would be all but missed.
    path = film(tmp_path / "a.mp4", [0, 0.1, 0.2, 0.3, 0.4, 4.5, 4.6, 4.7, 5.5, 5.9])
    assert shown(studio, studio.video(path, video_fps=1)) == [0, 4, 4, 4, 4, 7]


def test_a_phones_rotation_is_applied(studio, tmp_path):
    assert studio.video(film(tmp_path / "a.mp4", STEADY, rotation=90)).original_size == (48, 64)


def test_the_pixel_budget_and_the_frame_limit_hold(studio, tmp_path):
    path = film(tmp_path / "a.mp4", STEADY, size=(320, 240))
    clip = studio.video(path, video_max_frames=9, video_total_pixels=80_000)
    assert len(clip.times) == 8
    assert clip.times[-1] > 10  # spread over the whole video
    assert 50_000 < 4 * clip.size[0] * clip.size[1] <= 80_000


def test_bad_videos_are_refused_with_the_cause(studio, tmp_path):
    whole = film(tmp_path / "whole.mp4", STEADY, movflags="faststart").read_bytes()
    contents = {"empty": b"", "text": b"hello" * 100, "cut": whole[:-200]}
    contents["playlist"] = b"ffconcat version 1.0\nfile whole.mp4\n"
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(BadRowError, match="the video cannot be read"):
            studio.video(tmp_path / name)
    with pytest.raises(BadRowError, match=r"starts at 20 s, and the video lasts 11\.6 s"):
        studio.video(tmp_path / "whole.mp4", 20, 30)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_video_that_ends_long_before_its_header_says_is_refused(studio, tmp_path, name):
    path = film(tmp_path / name, STEADY, size=(320, 240))
    assert len(studio.video(path, video_fps=1).times) == 10
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(BadRowError, match="cut short"):
        studio.video(path)


def test_an_mp4_trimmed_by_its_edit_list_shows_what_is_left(studio, tmp_path):
    path = film(tmp_path / "a.mp4", STEADY)
    data = bytearray(path.read_bytes())
    struct.pack_into(">I", data, data.index(b"elst") + 12, 3600)  # milliseconds
    path.write_bytes(data)
    assert max(shown(studio, studio.video(path))) < 8


def test_time_counts_from_the_sound_if_that_starts_first(studio, tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        video = container.add_stream("mpeg4", rate=1, width=64, height=48)
        sound = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(sound.encode(silence))
        for second in range(2, 6):
            frame = av.VideoFrame.from_image(Image.new("RGB", (64, 48), (10 * second,) * 3))
            frame.pts = second
            container.mux(video.encode(frame))
        container.mux(video.encode())
    assert shown(studio, studio.video(tmp_path / "a.mkv", video_fps=1)) == [2, 2, 2, 3, 4, 5]


def test_the_frame_cache_spares_decoding_and_mends_itself(studio, tmp_path, monkeypatch):
    path, cache = film(tmp_path / "a.mp4", STEADY), {"preprocessed_data_path": str(tmp_path / "c")}
    first = studio.video(path, **cache)
    [entry] = (tmp_path / "c").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert studio.video(path, **cache) == first == studio.video(path)
    assert studio.video(path, 2, **cache) != first
    monkeypatch.delattr(preparer, "read_clip")
    assert studio.video(path, **cache) == first


def test_time_r1s_cache_is_read_as_tensors_only(studio, tmp_path):
    frames = torch.arange(6.0)[:, None, None, None].expand(6, 3, 56, 84) * 10
    torch.save([frames], tmp_path / "video_inputs.pt")
    (tmp_path / "video_kwargs.json").write_text(json.dumps({"fps": [2.0]}))
    clip = studio.video("absent.mp4", cached=str(tmp_path))
    assert (shown(studio, clip), clip.size, clip.times[1]) == ([0, 1, 2, 3, 4, 5], (84, 56), 0.5)
    torch.save([io.StringIO], tmp_path / "video_inputs.pt")
    with pytest.raises(BadRowError, match="not tensors"):
        studio.video("absent.mp4", cached=str(tmp_path))
