"""The parts that a model's blocks are made of.

A gateway reads the families' files for their configs, and must not load torch. A family therefore writes
`layers.Attention(...)`, and each name here is imported only at its first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splitfire.kernels.batch import Activation, Batch, NopeScaling, Routing
    from splitfire.layers.attention import Attention
    from splitfire.layers.block import Block, Cache, PreNormBlock, Residual
    from splitfire.layers.builder import Builder
    from splitfire.layers.delta_net import DeltaNet
    from splitfire.layers.experts import ExpertNames, Experts
    from splitfire.layers.mla import MlaAttention
    from splitfire.layers.mlp import GatedMlp
    from splitfire.layers.mtp import MtpLayer
    from splitfire.layers.norm import RmsNorm
    from splitfire.layers.sparse_mla import Indexing, SparseMlaAttention
    from splitfire.weights.pieces import Piece

__all__ = [
    "Activation",
    "Attention",
    "Batch",
    "Block",
    "Builder",
    "Cache",
    "DeltaNet",
    "ExpertNames",
    "Experts",
    "GatedMlp",
    "Indexing",
    "MlaAttention",
    "MtpLayer",
    "NopeScaling",
    "Piece",
    "PreNormBlock",
    "Residual",
    "RmsNorm",
    "Routing",
    "SparseMlaAttention",
]

# Between them, these modules define or import every name.
_MODULES = ("kernels.batch", "layers.block", "layers.experts", "layers.mtp", "layers.sparse_mla")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module_name in _MODULES:
            module = importlib.import_module(f"splitfire.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
