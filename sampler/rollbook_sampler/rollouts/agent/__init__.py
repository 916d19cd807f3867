"""Multi-turn rollouts: the loop, its context, and users' environments."""
