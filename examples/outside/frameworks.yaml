# The run that frameworks.py plays. A step trains on one group, and so on one library's episodes.
extends: quickstart

data:
  eval: null

sampler:
  outside_agents: true
  num_generations: 4
  max_new_tokens: 64
  max_prompt_tokens: 4096  # smolagents has a long system prompt
  max_staleness: 0  # so that every step compares the sampler's log-probs with the learner's

rewards: [environment]

objective:
  drop_zero_advantage: false

learner:
  groups_per_step: 1
  max_steps: 10
  eval_steps: null
