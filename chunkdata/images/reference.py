"""What stands for an image in a row: where its bytes are, and its size. It holds no pixels."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkdata.images.decoding import StoredImage, decoded, is_pillow, unusable
from chunkdata.readers.origins import Origin

ImageSize = tuple[int, int]  # width and height, once the image stands upright


@dataclass(frozen=True, eq=False)
class Reference:
    stored: StoredImage = field(repr=False)
    size: ImageSize
    name: str  # for messages
    origin: Origin  # of its row
    on_error: str = field(default="raise", repr=False)
    # The tokens that the processor gives it in its conversation.
    ids: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32), repr=False)

    @property
    def nbytes(self) -> int:
        """What it keeps in memory."""
        if is_pillow(self.stored):
            return self.size[0] * self.size[1] * 4
        return len(self.stored) if isinstance(self.stored, bytes) else 0

    def open(self) -> Any:
        """As a Pillow image, upright and in RGB. Raises BadSample."""
        image = decoded(self.stored, self.name, self.size[0] * self.size[1])
        if image.size != self.size:
            raise unusable(self.name, "has changed since its header was read")
        return image


class Placed(NamedTuple):
    """An image in a batch. Its tokens begin at `input_ids[row, column]`."""

    row: int
    column: int
    image: Reference
