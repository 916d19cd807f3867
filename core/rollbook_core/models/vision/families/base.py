"""What a family's adapter provides. Importing it loads neither torch nor Transformers."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rollbook_core.errors import ModelError, first_line
from rollbook_core.models.vision.images import Frames, Size
from rollbook_core.types import Grid, MediaItem

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.image_processing_utils import BaseImageProcessor

    from rollbook_core.models.settings import ModelSettings


class Family(ABC):
    """How a family resizes a picture, writes it as tokens, and turns it into features.

    Its vision tower is an encoder followed by mergers, which project to the decoder's width.
    """

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # as in config.json
    placeholder_tokens: ClassVar[tuple[str, ...]]
    template_takes_text: ClassVar[bool]  # or only lists of parts
    has_grid_positions: ClassVar[bool]  # multimodal rotary positions
    clip_opens_with_text: ClassVar[bool] = False  # so the template spaces it as it does text
    takes_max_pixels: ClassVar[bool] = True
    encodes_frames_apart: ClassVar[bool] = False  # so a frame's features are the same in any clip
    vllm_takes_pixels: ClassVar[bool] = True  # as `pixels` returns them
    two_way_layers: ClassVar[tuple[str, ...]] = ()  # kinds in which a picture sees itself whole
    # Patterns of module names. The encoder is the rest of the tower, and the decoder all else.
    tower: ClassVar[str]
    mergers: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def frozen_modules(cls, settings: "ModelSettings") -> str | None:
        """Return a pattern that matches the whole name of each module or weight not to train."""
        if settings.freeze_vision_modules:
            return rf"{cls.tower}\..*"
        return rf"(?!{cls.mergers}\.){cls.tower}\..*" if settings.fix_vit else None

    @classmethod
    @abstractmethod
    def most_patches(cls, config: "PreTrainedConfig", tokens: int, pictures: int) -> int:
        """Return how many patches the encoder may see for so many pictures among these tokens."""

    @cached_property
    def config(self) -> "PreTrainedConfig":
        return self._load("AutoConfig")

    @cached_property
    def image_processor(self) -> "BaseImageProcessor":
        return self._load("AutoImageProcessor")

    @property
    @abstractmethod
    def least_pixels(self) -> int:
        """The smallest `max_pixels` that it can honour."""

    @abstractmethod
    def fit_image(self, image: "Image", min_pixels: int | None, max_pixels: int | None) -> Frames:
        """Resize as the model's own pipeline does."""

    def processor_size(self, min_pixels: int | None, max_pixels: int | None) -> dict[str, int]:
        """Return the `size` with which the model's own image processor keeps to these limits."""
        raise NotImplementedError

    @abstractmethod
    def frame_size(self, size: Size, frames: int, total_pixels: int, min_pixels: int) -> Size:
        """Return the size of a clip's frames."""

    def token_id(self, *, video: bool) -> int:
        """Return the id of the placeholder token. By default a clip is shown as images."""
        return int(self.config.image_token_id)

    def part_type(self, picture: MediaItem) -> str:
        """Return the kind of message part that the chat template is given for it."""
        return "image"

    @abstractmethod
    def placeholder(self, picture: MediaItem) -> str:
        """Return what the chat template writes for that part."""

    @abstractmethod
    def expand_placeholder(self, picture: MediaItem) -> str:
        """Return the text that replaces it, with a placeholder token for each feature."""

    def label(self, number: int) -> str:
        """Return what comes before a conversation's picture of this number."""
        return ""

    def clip_text(self, times: tuple[float, ...], frame: str) -> str:
        """Write a clip as a series of images, for a model that was not trained on video."""
        return "".join(f"\nFrame at {time:.1f} s:{frame}" for time in times) + "\n"

    def count_tokens(self, picture: MediaItem) -> int:
        return sum(map(self.expand_placeholder(picture).count, self.placeholder_tokens))

    @abstractmethod
    def token_grids(self, picture: MediaItem) -> list[Grid]:
        """Return each grid of tokens that covers an image, in the order of their tokens."""

    def run_positions(self, picture: MediaItem) -> NDArray[np.int64]:
        """With grid positions, return [time, row, column] offsets for a run of placeholders."""
        raise NotImplementedError

    @abstractmethod
    def pixels(self, picture: MediaItem, frames: Frames) -> dict[str, "Tensor"]:
        """Return the encoder's inputs, by the names that Transformers and vLLM use."""

    def speed_up_encoder(self, model: "PreTrainedModel") -> None:  # noqa: B027 - most need nothing
        """Change how a newly loaded encoder runs, but not what it computes."""

    @abstractmethod
    def encode(self, model: "PreTrainedModel", pixels: dict[str, "Tensor"]) -> "Tensor":
        """Return what the encoder hands to the mergers."""

    @abstractmethod
    def merge(self, model: "PreTrainedModel", states: "Tensor") -> "Tensor":
        """Return [levels, tokens, width]: embeddings, then what is added to the first layers."""

    def decoder(self, model: "PreTrainedModel") -> "PreTrainedModel":
        """Return the language model without its head."""
        from rollbook_core.models.layers import text_decoder

        return text_decoder(model)

    def _load(self, loader: str) -> Any:
        import transformers

        try:
            return getattr(transformers, loader).from_pretrained(self._folder)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"model.name: cannot load the config or the processor in {self._folder}: "
                f"{first_line(error)}"
            ) from error
