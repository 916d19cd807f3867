"""Starting a run's workers and keeping them at work.

A `Plan` (plan.py) is everything that a worker needs to know. A launcher (launcher.py) starts each
worker in a process, on Ray or on this machine. A `WorkerGroup` replaces those that are lost, and
supervision.py runs the group until the work is done.
"""
