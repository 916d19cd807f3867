# Time-R1 on drawn videos, for a CPU: SmolVLM learns to say when a shape appears.
# The warm start teaches only the form of a reply. RL teaches the model to look.
extends: time_r1

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  use_peft: true
  freeze_vision_modules: true
  fix_vit: false

data:
  train: builtin:time_r1
  eval: builtin:time_r1
  video_max_frames: 4
  epochs: 1

sampler:
  max_new_tokens: 48
  max_staleness: 0  # a single step changes this policy a lot

# Those of time_r1, and the plain IoU as a metric.
rewards:
  - iou_v2
  - format
  - mqa_answer_reward
  - {name: iou, weight: 0}
  - {name: reward_timestep_pair, weight: 0}
  - {name: reward_think_length, weight: 0}
  - {name: reward_keyword_usage, weight: 0}
  - {name: reward_paragraph_structure, weight: 0}

warm_start:
  train: builtin:time_r1_format
  max_steps: 16
  learning_rate: 1.0e-3

learner:
  max_steps: 13
  # Each step has one video for each span, so that it favours none of them.
  groups_per_step: 4
  max_replaced_groups: 0
  learning_rate: 2.5e-4  # twice this can wreck the form of the replies
  lr_scheduler_type: linear
  eval_on_start: false  # the warm start ends with an evaluation of the same weights
