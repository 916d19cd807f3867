# MiniRL: importance-weighted REINFORCE on mean advantages, with no length normalisation.
extends: quickstart

objective:
  loss: MINIRL
  advantage_estimator: mean
  token_level_loss: false
  skip_length_normalization: true
  proximal: recompute
