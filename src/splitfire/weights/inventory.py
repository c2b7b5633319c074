"""Reads which tensors a checkpoint stores, since they say more surely than its config how the model is to be built."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from splitfire.checkpoint.config import ModelConfig, read_stored_config
from splitfire.checkpoint.files import TensorType, TensorTypes, read_json, weight_files
from splitfire.checkpoint.names import DecoderNames, published_names, stored_names
from splitfire.errors import SplitfireError
from splitfire.vision.base import Vision
from splitfire.vision.read import read_vision
from splitfire.weights.loader import Stored, open_tensors
from splitfire.weights.pieces import DTYPES

_COMPARED_ROWS = 4096  # how many rows of two tables are compared at a time


@dataclass(frozen=True)
class Inventory:
    """A model's config, with what its weight files hold."""

    config: ModelConfig
    names: DecoderNames
    dtypes: TensorTypes | None  # each stored tensor's dtype and shape, or None if only the config is known
    folder: Path | None = None
    vision: Vision | None = None

    @classmethod
    def of_config(cls, config: ModelConfig) -> Self:
        """Assume that the weights are stored as the config says, and as the family's are published."""
        return cls(config, published_names(config), None)

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_stored_config(folder)
        path = folder / "config.json"
        # A model that also has a vision part may say outside its text config that the tables are tied.
        tied = config.tie_word_embeddings or read_json(path).get("tie_word_embeddings") is True
        with open_tensors(weight_files(folder)) as stored:
            dtypes = dtypes_of(stored)
            names = stored_names(config, stored, tied=tied)
            # Many tied models store the table twice. Holding it once leaves more memory for KV.
            if tied and _are_copies(stored.get(f"{names.embedding}.weight"), stored.get(f"{names.output}.weight")):
                names = replace(names, output=names.embedding)
        return cls(config, names, dtypes, folder).with_vision(path)

    def with_vision(self, config_path: Path) -> Self:
        """Add how the model reads images. If that is not supported, it serves only text, and the gateway says why."""
        with contextlib.suppress(SplitfireError):
            return replace(self, vision=read_vision(config_path, assumes_defaults=self.dtypes is None))
        return self


def dtypes_of(stored: Mapping[str, Stored]) -> TensorTypes:
    return {name: TensorType(tensor.dtype, tensor.shape) for name, tensor in stored.items()}


def _are_copies(first: Stored | None, second: Stored | None) -> bool:
    """Return whether these are two separate matrices with the same values. Reading stops at the first difference."""
    if first is None or second is None or first is second:
        return False
    if (first.shape, first.dtype) != (second.shape, second.dtype) or len(first.shape) != 2 or first.dtype not in DTYPES:
        return False
    rows = first.shape[0]
    for start in range(0, rows, _COMPARED_ROWS):
        part = (slice(start, min(start + _COMPARED_ROWS, rows)),)
        if not torch.equal(first.values[part].view(torch.uint8), second.values[part].view(torch.uint8)):
            return False
    return True
