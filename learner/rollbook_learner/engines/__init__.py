"""Train engines: each holds a model, runs it forward and backward, and steps its optimizer.

The trainer knows only `TrainEngine` (local.py), and gets the same gradient from every one.
`LocalEngine` has the whole model in one process. fsdp.py and deepspeed.py shard it over ranks, on
what they share in sharded.py, and strategies.py is the table from `learner.strategy` to those two.
loading.py builds an engine from a model's files, which a sharded one reads by way of meta_init.py.
logprobs.py turns hidden states into the log-probs that a loss needs.
"""
