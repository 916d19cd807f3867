"""Asking language models behind OpenAI-compatible APIs, for judges and the browse agent."""
