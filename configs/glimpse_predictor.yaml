# GlimpsePrune, stage 1: fit the predictor of which image tokens to keep. The model stays frozen.
# It has not been run on a GPU. Afterwards: rollbook export --dir runs/glimpse_predictor predictor
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  freeze_vision_modules: true
  max_pixels: 12845056
  glimpse: {}  # the published design

data:
  train: mixture.yaml  # the paper uses 20,000 GQA rows of Visual-CoT
  epochs: 1

sampler:
  enable_sampling: false

objective:
  loss: CrossEntropy
  loc_weight: 1
  le_weight: 1

learner:
  max_steps: 2500
  groups_per_step: 8
  learning_rate: 1.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 250
  save_steps: 250
