# Offline RL: one pass over the quickstart run's stored rollouts, with their rewards.
extends: quickstart

data:
  train: run:quickstart
  epochs: 1

sampler:
  enable_sampling: false

objective:
  proximal: recompute  # the rollouts come from many policies, none of them this one
