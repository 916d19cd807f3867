"""The `unit_tests` reward: whether the code in a reply passes its task's tests.

Begin with `reward`. `suites` finds a task's tests in any of the usual layouts, with `scripts` for
those that are written as Python, and `replies` finds the code. `inside/` is what then runs in the
sandbox, and its first paragraph says why a solution cannot cheat.
"""
