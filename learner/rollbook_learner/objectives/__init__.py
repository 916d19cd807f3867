"""What is learnt from a group of rollouts.

An `Algorithm` (algorithm.py) says which models score the tokens, how rewards become advantages,
and what the loss is. Each family has one file, with its config keys beside its loss, and
settings.py registers them. masks.py and turn_credit.py serve all policy losses. The driver imports
these files to check a config, so none imports torch at its top: losses use tensors' own methods.
"""
