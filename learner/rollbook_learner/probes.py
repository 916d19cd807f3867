"""Choosing the few tokens by which samplers check each version.

The learner publishes its log-probs of these tokens with the weights. A sampler that has loaded the
version scores the same tokens, and stops if it gets other values.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from PIL import Image

from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision.media_tags import media_tag
from rollbook_core.models.vision.preparer import Preparer
from rollbook_core.types import Ids, MediaItem, Trajectory

_TOKENS = 24
# No model expects a picture's placeholders, so it is the words after them that are compared.
_CAPTION = "This is a round shape. It is dark in the middle, and it gets lighter towards the edge."


class Probes:
    def __init__(
        self, model: ModelSettings, put: Callable[[bytes], str], *, always_a_picture: bool = False
    ) -> None:
        self._model, self._put, self._always_a_picture = model, put, always_a_picture

    def choose(self, trajectory: Trajectory) -> tuple[Ids, tuple[MediaItem, ...]]:
        """Return the end of a real row, or a small picture where vision weights may change."""
        trains_vision = trajectory.pictures and not self._model.freeze_vision_modules
        if trains_vision or self._always_a_picture:
            return self._test_image
        return _first_and_last(trajectory.rows[0].tokens), ()

    @cached_property
    def _test_image(self) -> tuple[Ids, tuple[MediaItem, ...]]:
        """Always the same, so that an engine's stale cache of its features shows too."""
        model = self._model
        tokenizer = Tokenizer(model_folder(model), trust_remote_code=model.trust_remote_code)
        assert tokenizer.family is not None
        small = {"min_pixels": None, "max_pixels": tokenizer.family.least_pixels}
        preparer = Preparer(tokenizer.family, model.model_copy(update=small), self._put)
        picture = preparer.image(Image.radial_gradient("L").convert("RGB"))
        return tokenizer.encode_prompt(media_tag(picture) + _CAPTION), (picture,)


def _first_and_last(tokens: Ids) -> Ids:
    """Shorten a row to text that is still familiar, since rounding moves a surprised model far.

    Attention rests on the first token, and no model has seen a picture's markers with no picture.
    """
    after_pictures = np.flatnonzero(tokens < 0).max(initial=0) + 1
    kept = np.concatenate([tokens[:1], tokens[after_pictures:][1 - _TOKENS :]])
    return kept[kept >= 0]
