# CE-GRPO: clipped tokens keep a bounded gradient, which slows the fall of entropy.
extends: quickstart

objective:
  loss: CE-GRPO
  beta1: 0.75
  beta2: 1.0
