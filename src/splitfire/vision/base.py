"""Says what a model that reads images has to declare."""

import hashlib
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Struct
from PIL.Image import Image as Picture

from splitfire.checkpoint.config import Finite, Positive

Dimension = Annotated[int, Meta(gt=0, le=1 << 17)]  # a width, a number of layers, or a length in pixels
Resampling = Annotated[int, Meta(ge=0, le=5)]  # one of Pillow's filters


class ImageLayout(NamedTuple):
    """How one image appears in a prompt."""

    text: str  # takes the place of `Vision.placeholder`, and begins and ends with a control token
    tokens: int  # how many of the text's tokens are `Vision.token_id`; each of those takes one of the embeddings
    columns: int = 0  # the tokens in each row of the image, if rope gives them rows and columns


class Vision(Struct, frozen=True, kw_only=True):
    """A model's preprocessing of images, and the sizes of its vision tower. Each kind of tower has a subclass."""

    tower: ClassVar[str]  # the file in `splitfire.towers` that builds the tower
    placeholder: ClassVar[str]  # the control token that the chat template writes for an image
    # All that the template writes for an image, for the places in which it shows none itself, such as a tool's result.
    marker: ClassVar[str]

    token_id: Annotated[int, Meta(ge=0, lt=2**31)]
    # The tower's inputs are `(pixel * rescale_factor - image_mean) / image_std`.
    rescale_factor: Positive = 1 / 255
    image_mean: tuple[Finite, Finite, Finite] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    def layout(self, width: int, height: int) -> ImageLayout:
        """Lay out an upright image of that size. Raises ValueError, with the reason, if the model cannot take it."""
        raise NotImplementedError

    def tiles(self, picture: Picture) -> list[Picture]:
        """Resize an upright RGB picture, and cut it into the parts that the tower encodes one after another."""
        raise NotImplementedError

    @property
    def most_tokens(self) -> int:
        """An upper bound on any image's `ImageLayout.tokens`."""
        raise NotImplementedError

    @property
    def rope_axes(self) -> tuple[int, ...]:
        """For each of the text model's rope frequencies, whether it turns with time (0), rows (1) or columns (2).

        It is empty if an image's tokens have ordinary positions.
        """
        return ()

    @property
    def attends_both_ways(self) -> bool:
        """Whether, in the text model's window layers, an image's token also sees the image's later tokens."""
        return False

    @property
    def fingerprint(self) -> str:
        """A digest of these settings. It is part of each image's digest, so renaming a field would lose cached KV."""
        return hashlib.sha256(msgspec.json.encode([self.tower, self], order="sorted")).hexdigest()


def square_tiles(picture: Picture, side: int, columns: int, rows: int) -> list[Picture]:
    """Cut out tiles row by row, from the top left. They are black wherever they reach beyond the picture."""
    corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
    return [picture.crop((left, top, left + side, top + side)) for left, top in corners]
