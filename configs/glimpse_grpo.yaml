# GlimpsePrune, stage 2: GRPO with LoRA on rollouts pruned to their tasks' boxes.
# It has not been run on a GPU.
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  freeze_vision_modules: true
  max_pixels: 12845056
  use_peft: true
  lora_r: 32
  lora_alpha: 64
  glimpse:
    load_new_modules: predictor  # as exported from stage 1
    max_seq_length: 640

data:
  # The paper uses 240,000 rows of Visual-CoT. Give the mixture's entries
  # max_input_seq_length: 6000 and max_input_remain_seq_length: 512.
  train: mixture.yaml
  epochs: 1

sampler:
  engine: transformers
  num_generations: 4
  max_new_tokens: 128
  max_staleness: 0

# Each of the mixture's entries picks among these with score_funcs.
rewards: [precision_match, single_choice, one_box_format, one_box_iou]

objective:
  loss: GRPO
  kl_coef: 0.04
  token_level_loss: false
  drop_zero_advantage: false  # such rollouts still count in the KL term

learner:
  max_steps: 30000
  groups_per_step: 8
  learning_rate: 1.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 3000
  save_steps: 250
