"""The learner: it takes scored groups from the store, trains on them, and publishes versions.

Read worker.py for the loop, and trainer.py for one step. A step turns groups into examples
(examples.py) and those into micro-batches (packing.py). A train engine (engines/) gives their
log-probs, on one process or spread over ranks (parallel/), and an algorithm (objectives/) gives
the loss. policy.py and checkpoint.py save and restore what is trained.
"""
