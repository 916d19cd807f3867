# The run that agent.py plays. A few supervised steps first show the model how to write a call.
extends: quickstart

data:
  max_eval_tasks: 50

sampler:
  outside_agents: true
  episode_timeout: 60
  tool_call_parser: pythonic  # the fewest tokens
  update_in_flight: false  # the episodes are too short to be worth interrupting

rewards: [environment]  # what the agent posts

warm_start:
  train: ${CONFIG_DIR}/demonstrations.jsonl
  max_steps: 6
  groups_per_step: 4

learner:
  max_steps: 6
  eval_steps: null
