# XPO: preference training on one completion from the policy and one from the starting model,
# with a bonus for moving away from the latter.
extends: quickstart

objective:
  loss: XPO
  alpha: 1.0e-5
  beta: 0.1
  drop_zero_advantage: true  # a right-or-wrong reward often ties, and a tie teaches nothing

learner:
  groups_per_step: 8
