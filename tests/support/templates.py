"""Tokenizers for the published chat templates that TRL's wheel ships."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from tests.support.models import make_tokenizer

_TOKEN = re.compile(
    r"<\|[\w▁]+\|?>|<\w+\|>|<｜[\w▁]+｜>|</?(?:assistant|user|system)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
)
# Added but not special, as in Qwen's tokenizer.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def published_templates():
    """Return each one's text by its name, without those that TRL has rewritten."""
    spec = find_spec("trl")
    files = sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja")) if spec else []
    return {file.stem: file.read_text() for file in files if "training" not in file.stem}


def save_tokenizer(folder, template, *, special=(), plain=TAGS, eos=None, **files):
    """Save a tokenizer in which whatever looks like a token in the template is a special one."""
    tokenizer = make_tokenizer()
    found = sorted({*_TOKEN.findall(template or ""), *special} - set(plain))
    tokenizer.add_tokens(found, special_tokens=True)
    tokenizer.add_tokens([token for token in plain if token not in special])
    tokenizer.chat_template = template
    if eos:
        tokenizer.add_special_tokens({"eos_token": eos})
    tokenizer.save_pretrained(folder)
    config = {"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": None}
    config |= {"max_position_embeddings": 2**15} | files.pop("config", {})
    for name, content in (files | {"config": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return tokenizer
