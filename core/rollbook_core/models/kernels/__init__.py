"""Replacements for a model's layers, which give the same values faster or in less memory.

attention.py attends over a prefix tree, and eager.py does so with a model's own code. windows.py
attends within a vision encoder's windows. cpu_linear.py has faster matrix products for x86 CPUs,
and fused.py has LoRA and RMSNorm layers that make fewer passes over memory.
"""
