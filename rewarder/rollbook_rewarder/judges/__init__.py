"""LLM judges: rewards that ask a language model behind an OpenAI-compatible API.

`rewards` decides what the judge is asked about each completion, `prompts` words the request and
parses the reply, and `client` sends it and caches the verdict. A judge that cannot be reached, or
that gives no clear verdict, is retried and then gives no score. It never gives a 0.
"""
