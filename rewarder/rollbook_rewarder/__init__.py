"""The rewarder: reward functions, and the worker that scores stored trajectories with them."""
