"""The model APIs that agents speak, on one internal form.

completions.py is OpenAI's chat completions, and its `ChatRequest` makes the request that a sampler
reads. responses.py (OpenAI's Responses) and messages.py (Anthropic's Messages) translate theirs to
it, and word the sampler's reply in their own way. stream.py has a reply as it arrives.
"""
