"""The driver: the process that owns a run while `rollbook train` or `rollbook eval` works on it.

It never samples, scores or trains. training.py reads as the list of its steps: check the inputs,
open the run and become its one driver (opening.py), store the tasks, go back to the newest
checkpoint, keep the run's scores comparable (comparable.py), and supervise the workers until they
finish (supervision.py). evaluation.py does the same without a learner, and warm_start.py puts a
supervised run first. branching.py starts a run from a step of another, and joining.py adds workers
to a run that another job drives.

Before an evaluation, eval_config.py decides whether it belongs in the config's run, and
scoring_apart.py makes a new run for one that does not.

For a Python caller, arguments.py names its rows and callables in the config, callbacks.py reports
to it, and result.py is what it gets back.
"""

from rollbook.driver.result import Result

__all__ = ["Result"]
