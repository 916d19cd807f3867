"""Asking language models behind OpenAI-compatible APIs, for judges and the browse agent.

`model` makes one request to one model, and `client` retries it and then tries the next model in the
list. Their `settings` come from the run's config or from an `agent_config` file. No error that
leaves this package holds an API key.
"""
