# CISPO: clips the importance weight rather than the update, so no token loses its gradient.
extends: quickstart

objective:
  loss: CISPO
