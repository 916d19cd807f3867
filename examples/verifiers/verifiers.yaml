# The run that agent.py plays. `agent.py tasks` writes its task file.
extends: quickstart

data:
  train: tasks.jsonl
  eval: null
  val_split_ratio: 0.2

sampler:
  outside_agents: true
  episode_timeout: 60
  update_in_flight: false  # the episodes are too short to be worth interrupting

rewards: [environment]  # what the agent posts

learner:
  max_steps: 10
  eval_steps: null
