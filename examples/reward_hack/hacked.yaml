# The quickstart with a reward that can be hacked. docs/guides/reward-hack.md goes through it.
extends: quickstart

data:
  max_eval_tasks: 100

rewards:
  - last_number
  - {name: "${CONFIG_DIR}/style.py:shows_work", label: shows_work}

learner:
  max_steps: 20
  eval_steps: null
