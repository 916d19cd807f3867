# Supervised training on stored rollouts: the correct ones of the quickstart run.
extends: sft

data:
  train: run:quickstart
  where: reward = 1

learner:
  groups_per_step: 4
