"""GlimpsePrune: a small predictor drops the image tokens that a question does not need."""
