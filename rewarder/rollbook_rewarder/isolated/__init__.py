"""Rewards that run in child processes: users' functions, `math` and reward models.

Such code may hang in C, crash, fork, or run what the policy wrote, and only a process can be
stopped whatever it does. So each call goes to a child with a deadline. A child that misses it is
killed with all that it started, the call fails alone, and the next call gets a new child.

`rewards` and `math_reward` are the rewards as the scorer sees them. `arguments` prepares the call
of a user's function, and `pool` runs the processes. `child` is the other side, which the parent
never imports. `protocol` and `signature` are known to both.
"""
