"""Everything about a model on which the sampler and the learner must agree.

From a name to a model: hub.py finds the files, causal_lm.py loads and runs them, and lora.py adds
an adapter. A forward pass takes a prefix tree (prefix_tree.py), runs on the layers in kernels/, and
ends in the distribution that tokens are drawn from (distribution.py). fast_paths.py checks which
shortcuts a model allows.

From a conversation to token ids: tokenizer.py is the way in. It relies on chat_template.py, and on
control_tokens.py to keep a message from forging a turn. conversations.py and demonstrations.py
prepare a task's messages. channels.py divides a reply that has channels, and replies.py finds the
answer in a reply. vision/ adds images and video to both.
"""
