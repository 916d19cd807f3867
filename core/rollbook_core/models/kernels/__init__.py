"""Replacements for a model's layers, which give the same values faster or in less memory.

attention.py attends over a prefix tree, and eager.py lets it do so with a model's own code.
recurrent.py runs layers that carry a state over such a tree, and long_rope.py lets short and long
sequences share one. windows.py attends within a vision encoder's windows. cpu_linear.py has faster
matrix products for x86 CPUs, and fused.py has layers that make fewer passes over memory. On a CPU,
those and attention call the C++ in compiled/.
"""
