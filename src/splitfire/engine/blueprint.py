"""A model before it has a layout: from this come any rank's part of it, and every stage's shapes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from splitfire.checkpoint.config import ModelConfig, read_model_config
from splitfire.checkpoint.draft import read_draft_config
from splitfire.errors import SplitfireError
from splitfire.kernels.reference import Kernels
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.models.decoder import Decoder
from splitfire.parallel.mesh import Mesh
from splitfire.parallel.stages import cut_stages
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start


@dataclass(frozen=True)
class Blueprint:
    config: ModelConfig
    kernels: Kernels
    draft: str | None = None  # a folder

    @classmethod
    def read(cls, start: Start, kernels: Kernels) -> Self:
        return cls(read_model_config(Path(start.folder)), kernels, start.options.draft)

    def build(self, mesh: Mesh, layers: range | None = None) -> Decoder:
        """Nothing is allocated until it is loaded."""
        model = build_model(Builder(self.kernels, mesh), self.config, layers)
        if self.draft:
            model.add_head(Path(self.draft), read_draft_config(Path(self.draft), self.config))
        return model

    @cached_property
    def whole(self) -> Decoder:
        return self.build(Mesh())

    def stages(self, layout: Layout) -> list[Decoder]:
        """The first rank of each, which holds no less than the others. With more ranks than one, only for shapes."""
        if layout.ranks == 1:
            return [self.whole]
        if layout.ep > 1 and self.config.num_local_experts == 1:
            raise SplitfireError("--ep divides a model's experts, and this one has none: use --tp or --pp")
        mesh = Mesh(0, layout.width, layout.ep)
        return [self.build(mesh, layers) for layers in cut_stages(self.build(mesh).layer_costs(), layout.pp)]
