"""Compiling the CPU kernels, and doing without them."""

import ctypes
import sys

import pytest

from rollbook_core.models.kernels.compiled import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are for Linux")
library = build.library.__wrapped__


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """It counts its calls, and hands out what the real one has built."""
    if (real := build.library()) is None:
        pytest.skip("there is no compiler")
    script = tmp_path / "c++"
    script.write_text(f'echo >> {tmp_path}/calls; for last; do :; done; cp {real._name} "$last"')
    monkeypatch.setenv("CXX", f"sh {script}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: len((tmp_path / "calls").read_text())


def test_the_kernels_are_built_once_and_again_if_the_cached_file_is_spoilt(compiler, tmp_path):
    [cached] = (tmp_path / "cache" / "rollbook").glob("*") if library() else []
    assert (library()._name, compiler()) == (str(cached), 1)

    other = tmp_path / "other" / "rollbook" / cached.name  # since this process has that one open
    other.parent.mkdir(parents=True)
    other.write_bytes(b"")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
        assert library().swiglu_float32
    assert compiler() == 2


def test_a_home_that_cannot_be_written_to_still_gets_them(compiler, tmp_path):
    (tmp_path / "cache").touch()
    assert isinstance(library(), ctypes.CDLL)


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_without_a_working_compiler_the_user_is_told(command, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CXX", command)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert library() is None
    assert f"They need g++ ({command}: " in caplog.text
