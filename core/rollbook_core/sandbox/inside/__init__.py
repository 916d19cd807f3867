"""Code that runs inside a sandbox. It is sent there as text, and imports nothing of Rollbook's."""
