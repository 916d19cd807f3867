# Visual questions and box grounding, from a mixture. It has not been run on a GPU.
# Each of the mixture's entries picks its rewards with score_funcs.
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  use_peft: true
  freeze_vision_modules: true
  max_pixels: 1003520

data:
  train: mixture.yaml
  val_split_ratio: 0.02
  coordinate_frame: resized  # as Qwen2.5-VL answers; Qwen3-VL answers in thousandths

sampler:
  num_generations: 4
  max_prompt_tokens: 4096
  max_new_tokens: 128

rewards: [precision_match, single_choice, one_box_format, one_box_iou]

learner:
  max_steps: 500
  groups_per_step: 16
  learning_rate: 2.0e-5
