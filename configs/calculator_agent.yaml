# Teaches a 135M model to use a calculator over MCP, on a laptop's CPU: a few supervised steps
# show it the call, and RL then teaches it to rely on the tool and to copy numbers faithfully.
extends: quickstart

sampler:
  mcp_servers: ${CONFIG_DIR}/../examples/calculator/servers.json
  tool_connections: shared  # the calculator keeps no state, so one process serves all
  tool_call_parser: pythonic  # the fewest tokens
  end_on_plain_reply: true
  max_turns: 2
  max_new_tokens: 24
  update_in_flight: false  # the episodes are too short to be worth interrupting

warm_start:
  train: ${CONFIG_DIR}/../examples/calculator/demonstrations.jsonl
  max_steps: 6
  groups_per_step: 4

learner:
  max_steps: 15
  eval_steps: null
