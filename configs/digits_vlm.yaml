# Teaches a 256M vision-language model to read handwritten digits, on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  use_peft: true
  freeze_vision_modules: true
  max_pixels: 262144  # one 512 × 512 tile

data:
  train: builtin:digits
  eval: builtin:digits

sampler:
  max_new_tokens: 6

rewards: [last_number]

learner:
  max_steps: 25
  groups_per_step: 4
  learning_rate: 3.0e-4
