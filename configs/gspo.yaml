# GSPO: one ratio for a whole row. Its published band is so narrow that any stale row would be
# clipped, so the clip is centred on the learner's own weights and acts on the second update.
extends: quickstart

objective:
  loss: GSPO
  epsilon: 3.0e-4
  epsilon_higher: 1.0e-4
  token_level_loss: false
  proximal: recompute

learner:
  mini_batches: 2
