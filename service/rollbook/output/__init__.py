"""What a run shows while it works.

Workers print nothing of their progress. The driver reads it from the store and shows it in the
terminal (progress.py), copies it to TensorBoard or Weights & Biases (trackers.py), and closes with
a summary (summary.py). terminal.py formats text, numbers and tables for every command.
"""
