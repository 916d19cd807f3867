"""Rewards that ask a language model behind an OpenAI-compatible API."""
