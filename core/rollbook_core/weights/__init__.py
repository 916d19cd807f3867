"""A model's tensors in files, as the learner writes them and as samplers and exports read them.

Each rank of the learner writes its own parts of the tensors (shards.py), or only the numbers that
have changed since its last version (patches.py). Either way the tensors have the names and shapes
of the model's modules. A Hugging Face folder may have others, and model_files.py converts between
the two. checksums.py is how an engine proves that it holds a version.
"""
