"""A Transformers reward model, inside a process of its own."""

import hashlib
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from rollbook_core.errors import ModelError
from rollbook_core.network import compute_dtype, pick_device
from rollbook_core.records import Message
from rollbook_core.settings import ModelSettings


class Handler:
    """A call is a prompt and a completion."""

    def __init__(self, folder: Path, settings: ModelSettings, max_length: int | None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        device, trust = pick_device(), settings.trust_remote_code
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype=compute_dtype(settings, device),
            trust_remote_code=trust,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{settings.name} is not a reward model: it has no {missing[0]}.")
        if model.config.num_labels != 1:
            raise ModelError(f"{settings.name} has {model.config.num_labels} labels, not one.")
        self._model = model.to(device).eval()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust, truncation_side="left"
        )
        config = model.config.get_text_config()
        self._pad = getattr(config, "pad_token_id", None)
        context = getattr(config, "max_position_embeddings", None) or 2**31
        self._max_length = max_length or min(context, self._tokenizer.model_max_length)
        self.facts = {"weights": [_digest(file) for file in sorted(folder.glob("*.safetensors"))]}

    def __call__(self, calls: list[tuple[str | list[Message], str]]) -> list[list[float]]:
        rows = [self._encode(prompt, completion) for prompt, completion in calls]
        # The model finds a row's last token by its padding, so without any, rows go one by one.
        batches = [[row] for row in rows] if self._pad is None else [rows]
        return [[value] for batch in batches for value in self._score(batch)]

    def _encode(self, prompt: str | list[Message], completion: str) -> list[int]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if templated := self._tokenizer.chat_template is not None:
            reply = {"role": "assistant", "content": completion}
            text = self._tokenizer.apply_chat_template([*messages, reply], tokenize=False)
        else:
            text = "\n\n".join(message["content"] for message in messages) + completion
        ids: list[int] = self._tokenizer.encode(
            text.encode("utf-8", "replace").decode(),
            add_special_tokens=not templated,
            truncation=True,
            max_length=self._max_length,
        )
        return ids

    @torch.inference_mode()
    def _score(self, rows: list[list[int]]) -> Any:
        width, device = max(map(len, rows)), self._model.device
        ids = [row + [self._pad] * (width - len(row)) for row in rows]
        mask = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
        output = self._model(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
        )
        return output.logits[:, 0].float().tolist()


def _digest(file: Path) -> str:
    if re.fullmatch("[0-9a-f]{64}", name := file.resolve().name):
        return name  # the hub's cache names a file by this same digest
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
