"""The parts that a model's blocks are made of.

A gateway reads the families' files for their configs, and must not load torch. A family therefore writes
`layers.Attention(...)`, and each name here is imported only at its first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splitfire.kernels.batch import Activation, Batch, NopeScaling, Routing
    from splitfire.kernels.specs import CompressedSpec, HyperSpec, IndexerSpec, MixSumsSpec
    from splitfire.layers.attention import Attention
    from splitfire.layers.block import Block, Cache, PreNormBlock, Residual
    from splitfire.layers.builder import Builder
    from splitfire.layers.compressed import CompressedAttention
    from splitfire.layers.delta_net import DeltaNet
    from splitfire.layers.dspark import BlockAttention, DsparkLayers
    from splitfire.layers.embedding import VocabParallelEmbedding
    from splitfire.layers.experts import ExpertNames, Experts, LatentExperts
    from splitfire.layers.hyper import HyperBlock, HyperConnection, HyperMtpLayer, HyperStreams
    from splitfire.layers.lagged import LaggedStreams
    from splitfire.layers.mla import MlaAttention
    from splitfire.layers.mlp import GatedMlp
    from splitfire.layers.mtp import MtpLayer
    from splitfire.layers.ngrams import NgramBlock, NgramMemory, NgramShape
    from splitfire.layers.norm import RmsNorm
    from splitfire.layers.residuals import SumBlock, SumScorer, SumStreams
    from splitfire.layers.shared_attention import SharedAttention
    from splitfire.layers.sparse_mla import SparseMlaAttention
    from splitfire.weights.pieces import Piece

__all__ = [
    "Activation",
    "Attention",
    "Batch",
    "Block",
    "BlockAttention",
    "Builder",
    "Cache",
    "CompressedAttention",
    "CompressedSpec",
    "DeltaNet",
    "DsparkLayers",
    "ExpertNames",
    "Experts",
    "GatedMlp",
    "HyperBlock",
    "HyperConnection",
    "HyperMtpLayer",
    "HyperSpec",
    "HyperStreams",
    "IndexerSpec",
    "LaggedStreams",
    "LatentExperts",
    "MixSumsSpec",
    "MlaAttention",
    "MtpLayer",
    "NgramBlock",
    "NgramMemory",
    "NgramShape",
    "NopeScaling",
    "Piece",
    "PreNormBlock",
    "Residual",
    "RmsNorm",
    "Routing",
    "SharedAttention",
    "SparseMlaAttention",
    "SumBlock",
    "SumScorer",
    "SumStreams",
    "VocabParallelEmbedding",
]

# Between them, these modules define or import every name.
_MODULES = (
    "kernels.batch",
    "kernels.specs",
    "layers.block",
    "layers.hyper",
    "layers.experts",
    "layers.lagged",
    "layers.dspark",
    "layers.ngrams",
    "layers.shared_attention",
    "layers.mtp",
    "layers.residuals",
    "layers.sparse_mla",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module_name in _MODULES:
            module = importlib.import_module(f"splitfire.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
