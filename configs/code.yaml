# Teaches a 135M model to write small functions that pass their tests, on a laptop's CPU.
# Its code runs in a sandbox, which needs bubblewrap.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  use_peft: true

data:
  train: builtin:functions
  eval: builtin:functions

sampler:
  max_new_tokens: 64

rewards:
  - name: unit_tests
    timeout: 2

learner:
  max_steps: 26
  groups_per_step: 4
  learning_rate: 5.0e-4
