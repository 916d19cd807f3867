"""Rewards that run in child processes: `math`, reward models and users' functions.

`rewards`, `arguments` and `pool` are the parent's side. `child` loads the handlers (`function`,
`maths` and `model`), which the parent never imports. `signature` is known to both.
"""
