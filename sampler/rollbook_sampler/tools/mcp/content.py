"""Turning an MCP tool's result into text and images."""

from mcp import types

from rollbook_sampler.tools.images import decode_image
from rollbook_sampler.tools.results import json_text
from rollbook_sampler.tools.tool import CallError, Reply


def read_result(result: types.CallToolResult) -> Reply:
    texts, images = [], []
    for block in result.content:
        part = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(part, types.TextContent | types.TextResourceContents):
            texts.append(part.text)
        elif isinstance(part, types.ImageContent):
            images.append(decode_image(part.mime_type, part.data))
        elif isinstance(part, types.ResourceLink):
            texts.append(f"[{part.name}]({part.uri})")
        elif isinstance(part, types.BlobResourceContents) and "image/" in (part.mime_type or ""):
            images.append(decode_image(part.mime_type or "", part.blob))
        else:
            texts.append(f"[{part.mime_type or 'binary'} content left out]")
    text, structured = "\n".join(texts), result.structured_content
    # Servers repeat a structured result as text, so it is shown only when they have not.
    if not text and structured is not None:
        text = json_text(structured)
    if result.is_error:
        raise CallError("tool failed", text)
    return Reply(text, tuple(images), structured)
