# GSPO: one ratio for a whole row. Its published band is so narrow that the clip and the window
# would drop most stale rows, so sampling is on-policy and they act on a step's second update.
extends: quickstart

sampler:
  max_staleness: 0

objective:
  loss: GSPO
  epsilon: 3.0e-4
  epsilon_higher: 1.0e-4
  proximal: recompute  # in bfloat16, the sampler's log-probs are further off than the band is wide
  token_level_loss: false

learner:
  mini_batches: 2
