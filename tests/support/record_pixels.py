"""Records the pixels that transformers' processors of Kimi K2.5 and Llama 4 make when they resize with torchvision.

Install torchvision into a folder of its own, and run `PYTHONPATH=tests:FOLDER python tests/support/record_pixels.py`.
The samples came from transformers 5.27.1 and torchvision 0.28.0.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from support.pictures import saved, shapes

RECORDED = Path(__file__).parents[1] / "data/torchvision-pixels.npz"


def recorded_levels(folder):
    """The pixels of a picture that is shrunk and of one that is small, on their original scale of 0 to 255."""
    from support.vision import oracle_inputs

    pixels = oracle_inputs(folder, [saved(shapes(150, 97)), saved(shapes(11, 20))])["pixel_values"]
    return ((pixels.float() + 1) * 127.5).round().byte().numpy()


def import_torchvision():
    """Beside a CPU build of torch its compiled operators do not load. Importing it needs only two of their names."""
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import torchvision  # noqa: F401


if __name__ == "__main__":
    import_torchvision()  # before transformers does
    from support.vision import VISION_MODELS

    with tempfile.TemporaryDirectory() as root:
        folders = {name: VISION_MODELS[name](Path(root, name)) for name in ("kimi_k25", "llama4")}
        np.savez_compressed(RECORDED, **{name: recorded_levels(folder) for name, folder in folders.items()})
