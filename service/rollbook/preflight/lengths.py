"""A mixture's limits on a prompt's length, which depend on the model."""

import numpy as np

from rollbook_core.data.mixture import FilteredError
from rollbook_core.data.names import LENGTH_LIMITS
from rollbook_core.models.conversations import kwargs_of, split_prefill, tools_of
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision.media_tags import SHOWN, prompt_of
from rollbook_core.types import MediaItem, Task, as_messages


def has_limits(task: Task) -> bool:
    return any(type(task.columns.get(name)) is int for name in LENGTH_LIMITS)


def check_lengths(task: Task, tokenizer: Tokenizer, system_prompt: str | None) -> None:
    """Raise FilteredError for a task that is over a limit."""
    messages, prefill = split_prefill(as_messages(prompt_of(task), system_prompt))
    prompt = tokenizer.with_kwargs(kwargs_of(task)).prompt(messages, tools_of(task), prefill)
    whole = len(prompt.ids)
    lengths = whole, whole - _outside_the_boxes(task, tokenizer)
    for name, length in zip(LENGTH_LIMITS, lengths, strict=True):
        if type(limit := task.columns.get(name)) is int and length > limit:
            raise FilteredError(f"the prompt is over {name}", f"{length} tokens")


def _outside_the_boxes(task: Task, tokenizer: Tokenizer) -> int:
    """Count the tokens of the first image that no box touches."""
    columns = task.columns
    if not (tokenizer.family and columns.get(SHOWN) and columns.get("bbox_type") == "xyxy_norm"):
        return 0
    count = 0
    for grid in tokenizer.family.token_grids(MediaItem.of(columns[SHOWN][0])):
        outside = np.ones((grid.rows, grid.columns), bool)
        for box in np.reshape(columns["bboxes"], (-1, 2, 2)).clip(0, 1) * outside.shape[::-1]:
            (left, top), (right, bottom) = np.floor(box[0]), np.ceil(box[1])
            outside[int(top) : int(bottom), int(left) : int(right)] = False
        count += int(outside.sum())
    return count
