"""The user's own Python code, run inside the sampler: functions as tools, and environments.

functions.py makes a tool of a function. threads.py calls such code without blocking the event
loop, and module_copies.py gives each rollout its own copy of the variables in the user's modules.
"""
