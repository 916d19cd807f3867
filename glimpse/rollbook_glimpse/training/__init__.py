"""Training under visual-token pruning: the predictor, or an adapter on pruned rollouts, or both.

trainer.py and policy.py subclass the learner's, and objective.py has the predictor's own losses.
"""
