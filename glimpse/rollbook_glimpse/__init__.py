"""GlimpsePrune (arXiv 2508.01548): a predictor drops the image tokens that a question can spare.

A few learnt "glimpse" tokens follow the prompt through the first decoder layers. A small predictor
reads their attention to the image, and the image tokens that it rejects are left out of the later
layers and of decoding. pruned_model.py is that computation, which sampling/ and training/ share.

The rest of Rollbook knows this package through one file, `rollbook.config.extension`.
"""
