"""Run `rollbook selftest` from a checkout that is not installed: python scripts/selftest.py"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
paths = [str(marker.parents[1]) for marker in ROOT.glob("*/rollbook*/py.typed")]
paths += filter(None, [os.environ.get("PYTHONPATH")])
os.environ["PYTHONPATH"] = os.pathsep.join(paths)
os.execv(sys.executable, [sys.executable, "-P", "-m", "rollbook", "selftest", *sys.argv[1:]])
