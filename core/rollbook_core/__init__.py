"""What the sampler, the rewarder and the learner have in common. It imports none of them.

types.py has the records that pass between them, and is the place to start. data/ reads task files,
models/ loads a model and turns conversations into tokens, net/ has what HTTP clients and servers
share, and plugins/ loads the functions that users write. Errors that a user can act on are in
errors.py.
"""
