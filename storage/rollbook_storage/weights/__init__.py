"""Policy versions and checkpoints.

A version's row (versions.py) holds a manifest of blobs. How the learner's files become those
blobs, and the blobs a folder again, is the business of a transport (transport.py). A checkpoint
is always whole files.
"""
