"""The Transformers engine: any causal LM, on a CPU or a GPU.

engine.py takes requests, and batch.py steps them all a token at a time, on the model that policy.py
holds. requests.py draws the tokens. A decoder keeps the keys and values: shared_decoder.py holds a
group's prompt once, after prefill.py has run it, and native_decoder.py serves the architectures
that cannot share. backend.py has the config keys.
"""
