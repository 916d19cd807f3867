# GRPO: the clipped surrogate, with DAPO's higher upper clip and mean over tokens.
extends: quickstart

objective:
  loss: GRPO
  epsilon: 0.2
  epsilon_higher: 0.08
