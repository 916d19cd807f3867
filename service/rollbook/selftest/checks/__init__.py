"""The checks. Each takes a `Bench`, and returns a `Measured` or raises.

They run on the device that a worker would pick. Their references run on the CPU, in float32.
"""
