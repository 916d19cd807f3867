"""The tools that an agent calls: MCP servers, an MCP manager and plain Python functions.

A sampler opens one `Toolbox` (toolbox.py), which lists the tools of every source (mcp/, python/).
catalog.py decides which of them the model sees, and under which names. Each episode then gets a
`ToolSession` (session.py), which checks a call, runs it, and bounds the text and images that come
back. A call that fails is a result that the model is shown, and never ends the episode.
interpreter.py is the built-in `python` tool. browse.py can have a second model summarise pages.
"""
