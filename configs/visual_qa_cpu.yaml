# Visual questions and boxes on drawn shapes, for a CPU. A warm start first shows the formats.
extends: visual_qa

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  max_pixels: 262144

data:
  train: builtin:visual_qa
  eval: builtin:visual_qa
  val_split_ratio: 0
  coordinate_frame: thousandths

sampler:
  max_new_tokens: 24

warm_start:
  train: builtin:visual_qa
  max_steps: 6
  groups_per_step: 3
  learning_rate: 1.0e-3

learner:
  max_steps: 4
  groups_per_step: 3
  learning_rate: 2.0e-4
  eval_on_start: false
