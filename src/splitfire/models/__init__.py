"""The decoder stack that runs any family's blocks, and the draft heads."""

from dataclasses import replace

from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.families import families
from splitfire.layers.builder import Builder
from splitfire.models.decoder import Decoder
from splitfire.weights.inventory import Inventory


def build_model(
    build: Builder, source: Inventory | ModelConfig, layers: range | None = None, whole: Decoder | None = None
) -> Decoder:
    """Build the model, or the pipeline stage that has those layers. The weights are declared, but not yet loaded.

    A model that is to load a folder's weights needs that folder's inventory. A config is enough for shapes and sizes.
    A stage is built sooner if it is given the `whole` model, as built for the same mesh.
    """
    inventory = source if isinstance(source, Inventory) else Inventory.of_config(source)
    config = inventory.config
    build = replace(build, quantization=config.quantization, dtypes=inventory.dtypes, folder=inventory.folder)
    return Decoder(
        build, config, inventory.names, families()[config.model_type], layers, whole.mixers if whole else None
    )
