# On-policy distillation: the quickstart's untrained model learns from the quickstart's result.
# Run `rollbook train quickstart` first, or name another teacher.
extends: quickstart

sampler:
  num_generations: 1

objective:
  loss: OPD
  teacher_model: run:quickstart
  teacher_top_k: 16
  reward_weight: 0  # the reward only measures held-out accuracy

learner:
  groups_per_step: 8
