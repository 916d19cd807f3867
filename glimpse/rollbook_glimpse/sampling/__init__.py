"""The Transformers engine, with visual tokens pruned part-way through prefill."""
