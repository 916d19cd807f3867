"""Tokenizers for chat templates, among them the published ones that TRL's wheel ships."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from tests.support.models import SPECIAL, TEMPLATE, make_tokenizer

_TOKEN = re.compile(
    r"<\|[\w▁]+\|?>|<\w+\|>|<｜[\w▁]+｜>|</?(?:assistant|user|system)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
    r'|<\|"\|>|｜DSML｜'
)
# Added but not special, as in Qwen's tokenizer.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


@cache
def published_templates():
    """Return each one's text by its name, without those that TRL has rewritten."""
    files = sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
    return {file.stem: file.read_text() for file in files if "training" not in file.stem}


def published_template(name):
    """TRL is only a reference, and another version of it may ship other templates."""
    return published_templates().get(name) or pytest.skip(f"TRL has no template {name}")


def save_tokenizer(folder, template=TEMPLATE, *, special=(), plain=TAGS, eos=None, **files):
    """Save a tokenizer in which whatever looks like a token in the template is a special one."""
    tokenizer = make_tokenizer()
    found = sorted({*_TOKEN.findall(template or ""), *special} - set(plain))
    tokenizer.add_tokens(found, special_tokens=True)
    tokenizer.add_tokens([token for token in plain if token not in special])
    tokenizer.chat_template = template
    if eos:
        tokenizer.add_special_tokens({"eos_token": eos})
    return _save(folder, tokenizer, files)


def _save(folder, tokenizer, files):
    tokenizer.save_pretrained(folder)
    config = {"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": None}
    config |= {"max_position_embeddings": 2**15} | files.pop("config", {})
    for name, content in (files | {"config": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return tokenizer


def save_sentencepiece(folder, template=TEMPLATE, scheme="first"):
    """Save a tokenizer that adds a space at the start, or `always` after a special token too."""
    words = [*SPECIAL, "▁", "\n", *map(chr, range(33, 127)), "▁7", "▁4"]
    inner = Tokenizer(BPE({word: i for i, word in enumerate(words)}, [("▁", "7"), ("▁", "4")]))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    inner.decoder = decoders.Metaspace(prepend_scheme=scheme)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|start|>", eos_token="<|end|>", chat_template=template
    )
    return _save(folder, tokenizer, {})


def opening(text):
    """Return the plain template, with this at the end of its generation prompt."""
    return TEMPLATE.replace("assistant\n{% endif %}", f"assistant\n{text}{{% endif %}}")


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}
