"""The launcher and the precision that a machine gets when the user has chosen neither."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rollbook.config import load_config
from rollbook.launch import machine, precision
from rollbook.launch.environment import allocator_settings
from rollbook_core.models.hub import is_saved_in_bfloat16
from tests.support.models import make_model
from tests.support.vision import load_vlm, make_vlm

LORA = "model.use_peft=true"


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    """Linux with bfloat16 units, and with no GPU or cluster."""
    for name in ("RAY_ADDRESS", "ROLLBOOK_LAUNCHER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(machine, "_GPU_DRIVERS", [tmp_path / "gpu"])
    monkeypatch.setattr(precision, "has_bfloat16_units", lambda: True)
    return tmp_path


def test_ray_is_used_where_there_is_a_cluster_a_gpu_or_a_wish_for_it(laptop, monkeypatch):
    assert machine.launcher_name() == "local"
    for variable in [
        ("RAY_ADDRESS", "local"),
        ("RAY_ADDRESS", "auto"),
        ("ROLLBOOK_LAUNCHER", "ray"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(*variable)
            assert machine.launcher_name() == "ray"

    (laptop / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as head:
        (laptop / "ray" / "ray_current_cluster").write_text(f"127.0.0.1:{head.getsockname()[1]}")
        assert machine.launcher_name() == "ray"
    assert machine.launcher_name() == "local"  # as it has been stopped

    (laptop / "gpu").touch()
    assert machine.launcher_name() == "ray"


def test_the_users_own_allocator_settings_come_last(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    assert allocator_settings(keeps_memory=False) == {
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.hugetlb=0"
    }


@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, 2000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_a_workers_threads_spin_briefly_unless_the_user_chooses(own, spins):
    script = """
import multiprocessing, sys
from rollbook.launch import fork_server
fork_server.PRELOADED.clear()
fork_server.start()
with multiprocessing.get_context("forkserver").Pool(1) as pool:
    pool.apply(exec, [f"import ctypes; ctypes.CDLL({sys.argv[1]!r})"])
"""
    [library] = Path(torch.__file__).parent.glob("lib/libgomp*")
    others = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    shown = subprocess.check_output(
        [sys.executable, "-c", script, library],
        env=others | own | {"OMP_DISPLAY_ENV": "verbose"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown


def test_the_fork_server_starts_before_any_large_import_and_ends_with_a_refusal(laptop):
    script = """
import sys, psutil
from rollbook.launch import fork_server
fork_server.start_if_needed()
print(*{"torch", "ray", "sqlalchemy", "pydantic"} & set(sys.modules))
print(sum("forkserver" in " ".join(each.cmdline()) for each in psutil.Process().children()))
"""
    # A server that went on importing would hold the output open, and show its slow import.
    (laptop / "torch.py").write_text("import time; time.sleep(20); print('still importing')")
    environment = os.environ | {"ROLLBOOK_LAUNCHER": "local", "PYTHONPATH": str(laptop)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "\n1\n"


@pytest.mark.parametrize(
    ("dtype", "width", "words", "gains"),
    [
        (torch.bfloat16, 512, [], True),
        (torch.float32, 512, [], False),
        (torch.float16, 512, [], False),
        (torch.bfloat16, 64, [], False),
        (torch.bfloat16, 512, ["model.use_peft=false"], False),
        (torch.bfloat16, 512, ["model.torch_dtype=float32"], False),
        (torch.bfloat16, 512, ["learner.max_logprob_gap=0.001"], False),
        (torch.bfloat16, 512, ["sampler.engine=vllm"], False),
    ],
)
def test_auto_is_bfloat16_only_if_that_rounds_no_weight(laptop, dtype, width, words, gains):
    folder = make_model(laptop / "model", dtype=dtype, hidden_size=width)
    config = load_config("quickstart", [f"model.name={folder}", *words])
    assert precision.gains_from_bfloat16(config, config.model) == gains


def test_auto_is_float32_for_a_model_that_sees(laptop):
    folder = make_vlm(laptop / "model", hidden_size=512)
    load_vlm(folder).bfloat16().save_pretrained(folder)
    config = load_config("quickstart", [f"model.name={folder}"])
    assert is_saved_in_bfloat16(folder)
    assert not precision.gains_from_bfloat16(config, config.model)


def test_a_run_and_its_branch_keep_the_precision_that_it_began_in(project, monkeypatch):
    folder = make_model(project.folder / "model", dtype=torch.bfloat16)
    words = [f"model.name={folder}", LORA, "data.eval=null", "learner.save_steps=1"]
    monkeypatch.setattr(precision, "_NARROWEST_MODEL", 1)

    def shown(has_units, *command):
        monkeypatch.setattr(precision, "has_bfloat16_units", lambda: has_units)
        return project.run(*command)

    for name, has_units in [("fast", True), ("plain", False)]:
        train = ["train", "toy.yaml", *words, f"run.name={name}"]
        first = shown(has_units, *train, "learner.max_steps=1")
        moved = shown(not has_units, *train, "learner.max_steps=2")
        assert ["on CPU in bfloat16" in each for each in (first, moved)] == [has_units] * 2
    branch = ["branch", "toy.yaml", *words, "run.name=fast", "--step", 1, "--name", "twig"]
    assert "on CPU in bfloat16" in shown(False, *branch)
