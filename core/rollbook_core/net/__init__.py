"""HTTP, as more than one component needs it.

`guard` is the middleware in front of every service that Rollbook runs: it checks tokens, origins
and the size and depth of bodies. `chat_api` is the client for models behind OpenAI-compatible APIs.
"""
