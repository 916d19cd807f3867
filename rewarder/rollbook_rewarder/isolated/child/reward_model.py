"""A Transformers reward model, inside a process of its own."""

from pathlib import Path

import torch
import transformers

from rollbook_core.errors import DataError, ModelError
from rollbook_core.models.causal_lm import compute_dtype, pick_device
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.parsing import replace_surrogates
from rollbook_core.types import Message
from rollbook_rewarder.context import text_of, transcript
from rollbook_rewarder.isolated.child.main import RewardHandler
from rollbook_rewarder.isolated.protocol import Result


class Handler(RewardHandler):
    """A call is a conversation that ends with the completion."""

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
            folder, trust_remote_code=trust
        )
        config = model.config.get_text_config()
        self._pad = getattr(config, "pad_token_id", None)
        context = getattr(config, "max_position_embeddings", None) or 2**31
        self._max_length = max_length or min(context, self._tokenizer.model_max_length)
        has_template = self._tokenizer.chat_template is not None
        self._chat = Tokenizer(folder, trust_remote_code=trust) if has_template else None

    def __call__(self, calls: list[list[Message]]) -> list[list[Result]]:
        encoded = [self._encode(messages) for messages in calls]
        rows = [row for row in encoded if not isinstance(row, str)]
        # The model finds a row's last token by its padding, so without any, rows go one by one.
        batches = [[row] for row in rows] if self._pad is None else [rows]
        values = (value for batch in batches if batch for value in self._score(batch))
        return [[row if isinstance(row, str) else next(values)] for row in encoded]

    def _encode(self, messages: list[Message]) -> list[int] | str:
        """Return the ids of the whole conversation, or the reason why it cannot be shown whole."""
        messages = [each | {"content": text_of(each)} for each in messages]
        encode = self._chat.encode_conversation if self._chat else self._encode_without_template
        try:
            ids = encode(messages)
        except DataError as error:
            return str(error)
        if len(ids) > self._max_length:
            return f"the text has {len(ids):,} tokens, but max_length is {self._max_length:,}"
        return list(map(int, ids))

    def _encode_without_template(self, messages: list[Message]) -> list[int]:
        *earlier, reply = (transcript([each]) for each in messages)
        asked = "\n\n".join(earlier)
        # Or "12 + 3" and "15" would be read as "12 + 315".
        gap = " " if asked[-1:].strip() and reply[:1].strip() else ""
        text = replace_surrogates(asked + gap + reply)
        return list(self._tokenizer.encode(text, split_special_tokens=True))

    @torch.inference_mode()
    def _score(self, rows: list[list[int]]) -> list[float]:
        width, device = max(map(len, rows)), self._model.device
        ids = [row + [self._pad] * (width - len(row)) for row in rows]
        mask = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
        output = self._model(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
        )
        return output.logits[:, 0].float().tolist()
