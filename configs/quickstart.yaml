# Teaches a 135M model to answer small calculations, in a few minutes on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  use_peft: true

data:
  train: builtin:arithmetic
  eval: builtin:arithmetic

sampler:
  max_new_tokens: 24

rewards: [last_number]

learner:
  max_steps: 30
  groups_per_step: 4
  learning_rate: 3.0e-4
  eval_steps: 15
