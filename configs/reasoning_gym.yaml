# Teaches a 135M model one of reasoning-gym's tasks on a CPU. It needs the extra reasoning-gym.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  use_peft: true

data:
  train: &sums reasoning-gym:chain_sum(min_terms=2, max_terms=2, min_digits=1, max_digits=2)
  eval: *sums

sampler:
  max_new_tokens: 24

rewards: [reasoning_gym]

learner:
  max_steps: 30
  groups_per_step: 4
  learning_rate: 3.0e-4
  eval_steps: 15
