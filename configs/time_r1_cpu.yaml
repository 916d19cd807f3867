# Time-R1 on drawn videos, for a CPU. A warm start first shows the small model the format.
extends: time_r1

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  use_peft: true
  freeze_vision_modules: true
  fix_vit: false

data:
  train: builtin:time_r1
  eval: builtin:time_r1
  max_eval_tasks: 4
  video_max_frames: 4

sampler:
  max_new_tokens: 64

warm_start:
  train: builtin:time_r1
  max_steps: 10
  groups_per_step: 1
  learning_rate: 1.0e-3

learner:
  max_steps: 2
  groups_per_step: 2
  learning_rate: 2.0e-4
  eval_on_start: false
