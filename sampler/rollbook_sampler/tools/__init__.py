"""The tools that an agent calls: MCP servers, an MCP manager and plain Python functions."""
