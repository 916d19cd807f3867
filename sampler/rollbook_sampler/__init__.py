"""The sampler: it turns tasks into trajectories, with the learner's newest weights.

worker.py is the loop. It claims groups from the store and hands each to the run's kind of rollout
(rollouts/), which asks an engine (engines/) for tokens. An agent's replies are read by a parser
for the model's tool-call format (tool_parsers/), and its calls are run by tools/. teacher/ is
another worker, which has these engines score tokens instead of sampling them.
"""
