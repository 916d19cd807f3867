"""The Transformers engine, with visual tokens pruned part-way through prefill.

engine.py decides whether a group's mask comes from the task's boxes or from the predictor.
prefill.py runs the prompt with that mask. The cache then holds only the tokens that were kept, and
decoding goes on as for any shorter prompt. The mask is stored in the row, for the learner.
"""
