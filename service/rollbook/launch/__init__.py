"""Starting a run's workers and keeping them at work.

A `Plan` (plan.py) is everything that a worker needs to know, and hardware.py fits it to the
cluster. A launcher (launcher.py, chosen in registry.py) starts each worker in a process, on Ray or
on this machine, and actor.py is what runs there. A `WorkerGroup` (worker_group.py) watches the
processes, and replaces those that die or freeze. machine.py says which launcher suits this machine,
and precision.py which precision.
"""
