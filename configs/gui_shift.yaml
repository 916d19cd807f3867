# GUI-Shift (arXiv 2505.12493): name the action between two screenshots. It has not been run on a GPU.
# Point data.train at VLM-R1 conversations, whose boxes are in the screenshots' own pixels.
# On GPUs of 80 GB, set learner.ranks to 2 or more: all weights are trained, beside a reference.
model:
  name: Qwen/Qwen2.5-VL-3B-Instruct
  min_pixels: 3136
  max_pixels: 1003520  # 1,280 tokens a screenshot; the paper's script allows 12845056

data:
  train: gui_shift.jsonl
  val_split_ratio: 0.1
  epochs: 4
  coordinate_frame: resized  # as Qwen2.5-VL answers; Qwen3-VL answers in thousandths

sampler:
  temperature: 0.9
  max_prompt_tokens: 4096
  max_new_tokens: 256

rewards: [action_reward, format_reward]

objective:
  epsilon: 0.2
  epsilon_higher: 0
  kl_coef: 0.04

learner:
  max_steps: 100000  # the epochs end it sooner
  learning_rate: 1.0e-6
