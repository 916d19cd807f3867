"""The `unit_tests` reward: whether the code in a reply passes its task's tests.

Begin with `reward`. `suites` finds a task's tests in any of the usual layouts. `scripts` reads
those that are written as Python, with `runners` to call them and `names` to say what they take from
the solution. `replies` finds the code. `inside/` is what then runs in the sandbox, and its first
paragraph says why a solution cannot cheat.
"""
