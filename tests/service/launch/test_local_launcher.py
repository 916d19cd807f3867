"""The command with ROLLBOOK_LAUNCHER=local, under the signals that a user sends it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.ray_nodes import assert_all_end
from tests.support.service import launched, read_until

ENDLESS = ["learner.max_steps=1000", "learner.save_steps=1000", "data.eval=null"]
# One process runs the command twice, so that torch is imported only once.
TWICE = "from rollbook.cli import main; print('status', main(), flush=True); main()"


def test_ctrl_c_stops_after_a_checkpoint_and_a_killed_driver_leaves_no_worker(project):
    with launched(*ENDLESS, program=["-c", TWICE]) as process:
        read_until(process, r"step +2/")
        os.killpg(process.pid, signal.SIGINT)
        shown = read_until(process, "status")
        assert shown.endswith("The same command resumes the run.\nstatus 130\n")
        assert "Traceback" not in shown
        [step] = re.findall(r"Stopped at step (\d+)", shown)

        assert f"the checkpoint of step {step}.\n" in read_until(process, r"step +\d+/")
        family = process.children(recursive=True)
        workers = {pid for (pid,) in project.sql("SELECT pid FROM workers WHERE role <> 'driver'")}
        assert workers
        assert workers <= {each.pid for each in family}
        process.kill()
        assert_all_end(family)


ENVIRONMENTS = """
import os
from rollbook.config import load_config
from rollbook.launch.local_launcher import LocalLauncher
from rollbook_storage.store import Store
from tests.service.launch.test_contract import ToyPlan

config = load_config("toy.yaml")
with Store(config.store, config.run.folder, create=True) as store:
    store.ensure_run("toy")
for threads in "13":
    os.environ["OMP_NUM_THREADS"] = threads
    with LocalLauncher.connect() as cluster:
        launcher = LocalLauncher(ToyPlan(config, config.run.folder, config.model), [], cluster)
        print(*launcher.launch("teacher", 0)[0].outcome())
    os.environ.pop("OLD_PROXY", None)
"""


def test_a_second_run_in_one_process_has_the_variables_as_they_are_by_then(project):
    environment = os.environ | {"OLD_PROXY": "set", "PYTHONPATH": str(Path(__file__).parents[3])}
    shown = subprocess.check_output(
        [sys.executable, "-c", ENVIRONMENTS], env=environment, text=True
    )
    assert shown.splitlines() == ["set 1", "None 3"]
