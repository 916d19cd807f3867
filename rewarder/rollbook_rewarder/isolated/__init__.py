"""Rewards that run in child processes: `math`, reward models and users' functions.

`rewards` and `pool` are the parent's side. `child` and the handlers that it loads (`function`,
`maths` and `model`) are the child's, and are never imported by the parent.
"""
