# Supervised training: imitate each task's answer, or the assistant's turns in a chat file.
extends: quickstart

sampler:
  enable_sampling: false

objective:
  loss: CrossEntropy

learner:
  groups_per_step: 16
