"""Writes the sample images, with programs other than Pillow: ImageMagick 7.1.2 and pypng 0.20220715.

Each sample shows four quarters, and is 48 by 32 pixels when upright. The first word of its name is the key in
`QUARTERS` of `tests/vision/test_image_files.py`, which says how the quarters must look.
"""

import subprocess
from pathlib import Path

import png

FOLDER = Path(__file__).parent
COLOUR = ["rgb(200,30,40)", "rgb(20,180,60)", "rgb(30,60,220)", "rgb(240,220,10)"]
GREY = ["gray(0)", "gray(85)", "gray(170)", "gray(255)"]
BILEVEL = ["black", "white", "white", "black"]
HOLE = [*COLOUR[:3], "rgba(0,0,0,0)"]
VEIL = [*COLOUR[:2], "rgba(0,0,0,0.4)", "rgba(0,0,0,0)"]
GREY_VEIL = [*GREY[:2], "rgba(0,0,0,0.4)", "rgba(0,0,0,0)"]
SECOND_FRAME = "( -size 48x32 xc:black ) -set dispose background"
LOSSLESS = "-define webp:lossless=true"


def png_type(colour_type, depth):
    return f"-depth {max(depth, 8)} -define png:color-type={colour_type} -define png:bit-depth={depth}"


def magick(name, quarters, options="", prefix=""):
    top, bottom = (["(", f"xc:{left}", f"xc:{right}", "+append", ")"] for left, right in (quarters[:2], quarters[2:]))
    drawing = ["-size", "24x16", "-background", "none", *top, *bottom, "-append", "+repage"]
    settings = ["-quality", "95", "-define", "png:exclude-chunks=date,time", *options.split()]
    subprocess.run(["magick", *drawing, *settings, f"{prefix}{FOLDER / name}"], check=True)


def keyed(name, quarters, **options):
    """A PNG in which the last quarter's colour is the transparent one."""
    rows = [quarters[0] * 24 + quarters[1] * 24] * 16 + [quarters[2] * 24 + quarters[3] * 24] * 16
    with (FOLDER / name).open("wb") as file:
        png.Writer(48, 32, transparent=quarters[3], **options).write(file, rows)


magick("colour-8.png", COLOUR, png_type(2, 8))
magick("colour-16.png", COLOUR, png_type(2, 16))
magick("colour-interlaced.png", COLOUR, f"{png_type(2, 8)} -interlace PNG")
magick("colour-palette.png", COLOUR, png_type(3, 4))
magick("colour-baseline.jpg", COLOUR, "-sampling-factor 2x2")
magick("colour-progressive.jpg", COLOUR, "-interlace JPEG")
magick("colour-cmyk.jpg", COLOUR, "-colorspace CMYK")
magick("colour-restarts.jpg", COLOUR, "-define jpeg:restart-interval=1")
magick("colour-lossy.webp", COLOUR)
magick("colour-animated.webp", COLOUR, f"{SECOND_FRAME} {LOSSLESS}")
magick("colour-animated.gif", COLOUR, f"{SECOND_FRAME} -set comment Hello")
magick("colour-interlaced.gif", COLOUR, "-interlace GIF", prefix="GIF87:")
magick("grey-2.png", GREY, png_type(0, 2))
magick("grey-8.png", GREY, png_type(0, 8))
magick("grey-16.png", GREY, png_type(0, 16))
magick("grey-baseline.jpg", GREY, "-colorspace Gray")
magick("bilevel-1.png", BILEVEL, png_type(0, 1))
magick("hole-palette.gif", HOLE)
magick("hole-palette.png", HOLE, prefix="PNG8:")
magick("veil-8.png", VEIL, png_type(6, 8))
magick("veil-16.png", VEIL, png_type(6, 16))
magick("veil-palette.png", VEIL, "-depth 8 -type PaletteAlpha")
magick("veil-lossless.webp", VEIL, LOSSLESS)
magick("greyveil-8.png", GREY_VEIL, png_type(4, 8))
magick("greyveil-16.png", GREY_VEIL, png_type(4, 16))

for depth in (8, 16):
    scale = (2**depth - 1) // 255
    colours = [(200, 30, 40), (20, 180, 60), (30, 60, 220), (1, 2, 3)]
    quarters = [tuple(level * scale + (depth == 16) * 7 for level in colour) for colour in colours]
    keyed(f"hole-key-{depth}.png", quarters, greyscale=False, bitdepth=depth)
for depth in (2, 4, 8, 16):
    third = (2**depth - 1) // 3
    keyed(f"greyhole-key-{depth}.png", [(0,), (third,), (0,), (2 * third,)], greyscale=True, bitdepth=depth)
