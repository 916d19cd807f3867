"""Policy versions and checkpoints.

A version's row (versions.py) holds a manifest of blobs. How the learner's weights become those
blobs, and the blobs something that an engine loads, is the business of a transport. transport.py
says what one must do, patch_chains.py is the one that publishes, and registry.py lists them. A
checkpoint is always whole files. keeping.py decides what outlasts clean-up.
"""
