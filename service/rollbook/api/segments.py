"""A stored row as segments of tokens, with each token's text if the run's tokenizer is here.

Only `tokenizer.json` is read: the server downloads nothing, and runs no model's code.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer

from rollbook.preflight.start_model import start_model_folder, vocabulary_fingerprint
from rollbook_core.models.vision.placeholders import runs_of, to_model_ids
from rollbook_core.types import MediaItem, Row
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.store import Run

_FILE = "tokenizer.json"
_LONGEST_WAIT = 8  # tokens that may end inside a character before they are shown as they are


class NoVocabularyError(Exception):
    pass


def vocabulary_of(run: Run) -> Tokenizer:
    row = run.row()
    source = row.identity.get("model.source")
    for file in _places(run, row.config, row.identity) if source else ():
        if file.is_file():
            fingerprint, tokenizer = _load(file, file.stat().st_mtime_ns)
            if tokenizer and fingerprint == row.identity["vocabulary"]:
                return tokenizer
    raise NoVocabularyError(
        f"Tokens are shown as ids, as the server's machine does not have the {_FILE} of "
        f"{source or 'the model'} that this run used."
    )


def segments(
    row: Row, pictures: Sequence[MediaItem], vocabulary: Tokenizer | None
) -> list[JsonObject]:
    ids = to_model_ids(row.tokens, pictures).tolist()
    texts = token_texts(vocabulary, ids) if vocabulary else None
    facts: dict[int, JsonObject] = {}
    edges = {0, len(ids)}
    for start, length, place in runs_of(row.tokens, pictures):
        facts[start] = {"kind": "picture", "picture": place, "texts": None}
        edges |= {start, start + length}
    for span in (span for span in row.spans if span.stop > span.start):
        facts[span.start] = {
            "kind": "sampled",
            "logprobs": [each if math.isfinite(each) else None for each in span.logprobs.tolist()],
            "version": span.version,
            "turn": span.turn,
            "trained": span.trained,
        }
        edges |= {span.start, span.stop}
    return [
        {"kind": "context", "ids": ids[start:stop], "texts": texts and texts[start:stop]}
        | facts.get(start, {})
        for start, stop in pairwise(sorted(edges))
    ]


def token_texts(vocabulary: Tokenizer, ids: list[int]) -> list[str]:
    """Return the text that each token adds. A character of several tokens goes to the last."""
    texts, context, shown = [], 0, 0
    for end in range(1, len(ids) + 1):
        # After what came before, since a token's leading space may depend on that.
        before = vocabulary.decode(ids[context:shown], skip_special_tokens=False)
        whole = vocabulary.decode(ids[context:end], skip_special_tokens=False)
        if whole.endswith("\ufffd") and end - shown < _LONGEST_WAIT and end < len(ids):
            texts.append("")
        else:
            texts.append(whole[len(before) :])
            context, shown = shown, end
    return texts


def _places(run: Run, config: JsonObject, identity: JsonObject) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    source, revision = identity["model.source"], identity["model.revision"]
    places = [start_model_folder(run.store.run_dir, run.name, config["model"]["name"]) / _FILE]
    if revision is None:
        return [*places, Path(source, _FILE)]
    cached = try_to_load_from_cache(source, _FILE, revision=revision)
    return [*places, Path(cached)] if isinstance(cached, str) else places


@lru_cache(8)
def _load(file: Path, _modified: int) -> tuple[str, Tokenizer | None]:
    try:
        return vocabulary_fingerprint(file.parent), Tokenizer.from_file(str(file))
    except Exception:  # noqa: BLE001 (the library raises nothing narrower)
        return "", None
