"""What a family's adapter provides. Importing it loads neither torch nor Transformers."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from rollbook_core.errors import ModelError, first_line
from rollbook_core.models.vision.images import Frames, Size
from rollbook_core.types import Grid, MediaItem

if TYPE_CHECKING:
    from torch import Tensor


class Family(ABC):
    name: ClassVar[str]
    placeholder_tokens: ClassVar[tuple[str, ...]]
    template_takes_text: ClassVar[bool]  # or only lists of parts
    has_grid_positions: ClassVar[bool]  # multimodal rotary positions
    # Patterns of module names. The encoder is the rest of the tower, and the decoder all else.
    tower: ClassVar[str]
    mergers: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def config(self) -> Any:
        return self._load("AutoConfig")

    @cached_property
    def image_processor(self) -> Any:
        return self._load("AutoImageProcessor")

    @property
    @abstractmethod
    def least_pixels(self) -> int:
        """The smallest `max_pixels` that it can honour."""

    @abstractmethod
    def fit_image(self, image: Image, min_pixels: int | None, max_pixels: int | None) -> Frames:
        """Resize as the model's own pipeline does."""

    @abstractmethod
    def processor_size(self, min_pixels: int | None, max_pixels: int | None) -> dict[str, int]:
        """Return the `size` with which the model's own image processor keeps to these limits."""

    @abstractmethod
    def frame_size(self, size: Size, frames: int, total_pixels: int, min_pixels: int) -> Size:
        """Return the size of a clip's frames."""

    @abstractmethod
    def token_id(self, *, video: bool) -> int: ...

    @abstractmethod
    def part_type(self, picture: MediaItem) -> str:
        """Return the kind of message part that the chat template is given for it."""

    @abstractmethod
    def placeholder(self, picture: MediaItem) -> str:
        """Return what the chat template writes for that part."""

    @abstractmethod
    def spell(self, picture: MediaItem) -> str:
        """Return the text that takes its place."""

    def count_tokens(self, picture: MediaItem) -> int:
        return sum(map(self.spell(picture).count, self.placeholder_tokens))

    @abstractmethod
    def token_grids(self, picture: MediaItem) -> list[Grid]:
        """Return each grid of tokens that covers an image, in the order of their tokens."""

    def run_positions(self, picture: MediaItem) -> NDArray[np.int64]:
        """Return [time, row, column] offsets for a run of its placeholders."""
        raise NotImplementedError

    @abstractmethod
    def pixels(self, picture: MediaItem, frames: Frames) -> dict[str, "Tensor"]:
        """Return the encoder's inputs, by the names that Transformers and vLLM use."""

    @abstractmethod
    def encode(self, model: Any, pixels: dict[str, "Tensor"]) -> "Tensor":
        """Return what the encoder hands to the mergers."""

    @abstractmethod
    def merge(self, model: Any, states: "Tensor") -> "Tensor":
        """Return [levels, tokens, width]: embeddings, then what is added to the first layers."""

    @abstractmethod
    def decoder(self, model: Any) -> Any: ...

    def _load(self, loader: str) -> Any:
        import transformers

        try:
            return getattr(transformers, loader).from_pretrained(self._folder)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"model.name: cannot load the config or the processor in {self._folder}: "
                f"{first_line(error)}"
            ) from error
