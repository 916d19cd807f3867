"""`rollbook selftest` as a user runs it: from a checkout, healthy or with faults planted in it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from rollbook.cli import main
from rollbook.selftest import runner, settings
from rollbook.selftest.catalogue import CHECKS, select
from rollbook_core.models.settings import ModelSettings
from rollbook_learner.settings import LearnerSettings

ROOT = Path(__file__).parents[3]


def selftest(folder, *words, checkout=ROOT, python=sys.executable):
    """Return the exit status and the output, once sure that it has left nothing behind."""
    (place := folder / "place").mkdir()
    environment = os.environ | dict.fromkeys(("HOME", "TMPDIR", "TRITON_CACHE_DIR"), str(place))
    environment |= {"ROLLBOOK_DATABASE_URL": "postgresql://127.0.0.1:1/unused"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": "", "SELFTEST_OF": str(folder)}
    command = [python, checkout / "scripts/selftest.py", *words]
    done = subprocess.run(command, cwd=place, env=environment, capture_output=True, text=True)
    assert done.stderr == ""
    assert list(place.iterdir()) == []
    every = psutil.process_iter(["environ"])
    ours = [
        each for each in every if (each.info["environ"] or {}).get("SELFTEST_OF") == str(folder)
    ]
    assert psutil.wait_procs(ours, 5)[1] == []
    return done.returncode, done.stdout


def with_faults(folder, faults):
    """Return a copy of the checkout, with code added to the end of some modules."""
    for package in (marker.parent for marker in ROOT.glob("*/rollbook*/py.typed")):
        shutil.copytree(package, folder / package.relative_to(ROOT))
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    for module, code in faults.items():
        [file] = folder.glob(f"*/{module.replace('.', '/')}.py")
        file.write_text(f"{file.read_text()}\n{code}\n")
    return folder


def python_with_only(folder, *names, without):
    """Make an environment that has these packages and what they require, and no other."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    wanted, seen = [Requirement(name) for name in names], set()
    while wanted:
        if (requirement := wanted.pop()) in seen or requirement.name == without:
            continue
        seen.add(requirement)
        with suppress(PackageNotFoundError):
            found = distribution(requirement.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                with suppress(FileExistsError):
                    (site / top).symlink_to(found.locate_file(top))
            for each in map(Requirement, found.requires or ()):
                extras = ({"extra": extra} for extra in ("", *requirement.extras))
                if not each.marker or any(map(each.marker.evaluate, extras)):
                    wanted.append(each)
    return folder / "bin/python"


def by_check(output):
    return {result["check"]: result for result in map(json.loads, output.splitlines())}


@pytest.fixture
def python(tmp_path):
    """Only some releases of the hub's client bring pydantic."""
    return python_with_only(tmp_path / "env", "torch", "transformers", "peft", without="pydantic")


def test_the_checks_of_devices_pass_with_only_torch_transformers_and_peft(tmp_path, python):
    quick = ["checksums", "blocks.bf16", "transformers.patches", "lora.fp32", "routing.fp32"]
    untried = {
        "graphs.experts": "no GPU",
        "loop": "SQLAlchemy is not installed",
        "vllm.lora": "vLLM is not installed",
        "layouts.zero3.bf16": "DeepSpeed is not installed",
    }
    status, output = selftest(tmp_path, *quick, *untried, "--json", python=python)
    assert status == 0, output
    results = by_check(output)
    assert {name: results.pop(name)["note"] for name in untried} == untried
    assert list(results) == [check.name for check in select(quick)]
    assert all(each["error"] <= each["limit"] for each in results.values())


def test_a_wrong_mask_and_a_fast_path_that_turns_itself_off_each_fail(
    tmp_path, python, monkeypatch
):
    monkeypatch.setenv("CXX", "no-such-compiler")  # whose kernel would need no mask
    faults = {
        "rollbook_core.models.kernels.attention": (
            "visibility = lambda queries, keys, ends: keys <= queries[:, None]"
        )
    }
    words = "causal.fp32", "blocks.bf16", "transformers.update.fp32"
    checkout = with_faults(tmp_path / "copy", faults)
    status, output = selftest(tmp_path, *words, checkout=checkout, python=python)
    rows = {line.split()[0]: line for line in output.splitlines()[:5]}
    assert status == 1
    assert "passed" in rows["attention.causal.fp32"]
    assert "FAILED" in rows["attention.blocks.bf16"]
    # The engine notices the mask, and samples rightly without it.
    assert "Running qwen3 without tree attention" in rows["transformers.update.fp32"]
    assert "2 passed, 2 failed and 0 not tried" in output
    assert output.endswith("Failed: attention.blocks.bf16 transformers.update.fp32\n")


@pytest.mark.cluster
def test_ranks_agree_after_a_hang_and_a_run_learns_after_a_ranks_crash(tmp_path):
    faults = {
        "rollbook.selftest.runner": (
            "_run = _Workers.run\n"
            "_Workers.run = lambda w, check, s: _run(w, check, 1 if 'sums' in check.name else s)"
        ),
        "rollbook.selftest.checks.devices": "import time\ndef checksums(_): time.sleep(1000)",
        "rollbook_learner.parallel.context": (
            "import os\n_ours = ulysses_attention\n"
            "ulysses_attention = lambda *given: os.abort() if given[2].index else _ours(*given)"
        ),
    }
    words = "checksums", "pp.fp32", "cp.fp32", "loop", "--json", "--minutes=20"
    status, output = selftest(tmp_path, *words, checkout=with_faults(tmp_path / "copy", faults))
    results = by_check(output)
    hang, crash = results.pop("checksums"), results.pop("layouts.cp.fp32")
    assert (status, hang["status"], crash["status"]) == (1, "failed", "failed")
    assert "did not end" in hang["note"]
    assert "in checksums" in hang["log"]
    assert "Abort" in crash["note"] + crash["log"]  # the other rank may speak first
    assert [each["status"] for each in results.values()] == ["passed"] * 3, results


@pytest.mark.parametrize("check", [each for each in CHECKS if each.ranks and "p.fp32" in each.name])
def test_the_plain_settings_are_what_the_real_sections_would_be(check):
    layout = {key: value for key, value in check.arguments.items() if key.endswith("_size")}
    keys = settings.ADAM | layout | {"learning_rate": settings.LEARNING_RATE}
    keys["gradient_checkpointing"] = False  # unset, it is the driver that decides
    ranks, model = check.ranks or 1, (Path("m"), "bfloat16")
    pairs = [
        (settings.learner_settings(ranks, **layout), LearnerSettings(ranks=ranks, **keys)),
        (
            settings.model_settings(*model, lora=True),
            ModelSettings(**settings.model_keys(*model, lora=True)),
        ),
    ]
    for plain, real in pairs:
        assert type(vars(plain).pop("sharding", None)) is type(getattr(real, "sharding", None))
        assert vars(plain) == {key: getattr(real, key) for key in vars(plain)}


@pytest.mark.parametrize(
    ("visible", "gpus", "expected"),
    [(None, 8, ["0", "1"]), ("5,GPU-ab,2", 3, ["5", "GPU-ab"]), (None, 1, ["", ""])],
)
def test_each_rank_gets_a_gpu_of_its_own_or_none_gets_any(visible, gpus, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [runner._devices(rank, 2, gpus)["CUDA_VISIBLE_DEVICES"] for rank in (0, 1)] == expected


def test_bad_arguments_are_named_and_the_manual_names_every_check(capsys):
    assert main(["selftest", "grapsh"]) == main(["selftest", "--minutes=nan"]) == 1
    message = capsys.readouterr().err
    assert "Did you mean graphs?" in message
    assert "--minutes must be" in message
    assert main(["selftest", "--list"]) == 0
    page = (ROOT / "docs/reference/gpus.md").read_text()
    names = {
        name.removesuffix(".fp32").removesuffix(".bf16") for name in capsys.readouterr().out.split()
    }
    assert [name for name in names if f"`{name}`" not in page] == []
