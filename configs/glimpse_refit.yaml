# GlimpsePrune, stage 3: fit the predictor again, to the model with stage 2's adapter merged in.
# It has not been run on a GPU.
extends: glimpse_predictor

model:
  name: run:glimpse_grpo
  glimpse:
    load_new_modules: predictor
