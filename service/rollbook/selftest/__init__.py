"""`rollbook selftest`: each path that this machine allows, on tiny models, against a reference.

catalogue.py lists the checks, whose code is in checks/. runner.py hands them one by one to the
processes of worker.py, and replaces those after a failure. A check gets its models and engines
from a `Bench` (bench.py). models.py makes the models, and reference.py computes what they must
give. The project's tests use those two as well.

The checks of devices must run with nothing but torch, Transformers and PEFT. So whatever else a
check needs is imported inside it, and is named in the catalogue.
"""
