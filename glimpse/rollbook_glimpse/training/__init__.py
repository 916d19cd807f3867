"""Training under visual-token pruning: the predictor, or an adapter on pruned rollouts."""
