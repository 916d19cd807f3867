"""Episodes that external agents play: programs that run their own loop over the chat API.

The sampler never speaks to an agent. It offers episodes in the store, the REST API leaves each chat
request there, and the sampler stores the reply (rollouts.py). replies.py samples one reply, from a
prompt that history.py builds out of the request's messages, within any grammar that constraints.py
makes for it. messages.py words the reply for the agent. When the episode is over, assembly.py joins
its exchanges into one trajectory.
"""
