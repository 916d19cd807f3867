"""The teacher: a worker that scores the policy's tokens with other models, for distillation.

It is here because it runs on the sampler's engines. worker.py has its loop, and server.py asks a
vLLM server in place of an engine of its own.
"""
