extends: quickstart

data:
  train: ${CONFIG_DIR}/guess.jsonl
  eval: null

sampler:
  environment: ${CONFIG_DIR}/guess.py:Guess
  max_turns: 3

rewards: [environment]

learner:
  max_steps: 5
  eval_steps: null
