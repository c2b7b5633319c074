"""The steps of preprocessing that several models share."""

from PIL.Image import Image as Picture

# Pillow may resize the rows first, so a thin picture can pass through one that is as tall as itself and a tile wide.
_LONGEST_SIDE = 65_535  # which is also JPEG's limit


def check_sides(width: int, height: int) -> None:
    """Raise ValueError for a picture so long that resizing it could take gigabytes."""
    if max(width, height) > _LONGEST_SIDE:
        raise ValueError(f"it is {width} x {height} pixels, and no side may be longer than {_LONGEST_SIDE:,}")


def square_tiles(picture: Picture, side: int, columns: int, rows: int) -> list[Picture]:
    """Cut out tiles row by row, from the top left. They are black wherever they reach beyond the picture."""
    corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
    return [picture.crop((left, top, left + side, top + side)) for left, top in corners]
