"""The published vision towers at their full size, without their weights: tensors, memory, settings and templates."""

import copy
import json
import math
import random
import sys

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from PIL import Image
from transformers.utils.chat_template_utils import render_jinja_template

from splitfire.checkpoint.files import TensorType
from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.layers.builder import Builder
from splitfire.towers import build_tower
from splitfire.vision.files import MAX_PIXELS, MAX_SIDE
from splitfire.vision.read import read_vision

from support.processors import image_processor_class
from support.published_towers import PUBLISHED_TOWERS
from support.spread import exhaustive_only
from support.templates import template_source
from support.vision import finish

KINDS = ["qwen3_5", "gemma4", "kimi_k25", "llama4"]
META = Kernels(torch.device("meta"), torch.bfloat16)


def published(folder, kind, tower=None, settings=None):
    config, preprocessor = PUBLISHED_TOWERS[kind]
    config = config | {"vision_config": config["vision_config"] | (tower or {})}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor | (settings or {})))
    return read_vision(folder / "config.json")


def text_size(kind):
    return PUBLISHED_TOWERS[kind][0]["text_config"]["hidden_size"]


def sizes_of_images(count):
    """Screens, the extremes that a file may have, and random sizes of every order of magnitude."""
    rng = random.Random(0)
    sizes = [(1, 1), (336, 336), (672, 336), (1920, 1080), (8192, 8192), (MAX_SIDE, 1), (1, MAX_SIDE), (MAX_SIDE, 1024)]
    sizes += [(200, 1), (201, 1), (280, 1), (7168, 461), (48, 80)]
    sizes += [(int(MAX_SIDE ** rng.random()), int(MAX_SIDE ** rng.random())) for _ in range(count)]
    return [size for size in sizes if math.prod(size) <= MAX_PIXELS]


@pytest.mark.parametrize("kind", PUBLISHED_TOWERS)
def test_a_plan_assumes_the_published_preprocessor(tmp_path, kind):
    assert published(tmp_path, kind) == read_vision(tmp_path / "config.json", assumes_defaults=True)


@pytest.mark.parametrize("kind", [*KINDS, exhaustive_only("qwen3_5_moe")])
def test_the_tower_has_every_vision_tensor_of_transformers(tmp_path, kind):
    config = copy.deepcopy(PUBLISHED_TOWERS[kind][0])
    config["text_config"] = {"hidden_size": text_size(kind), "num_hidden_layers": 1, "num_attention_heads": 8}
    config["text_config"] |= {"num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**config))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    shapes = {name: shape for name, shape in shapes.items() if "language_model" not in name and "lm_head" not in name}
    stored = {name: TensorType("BF16", shape) for name, shape in shapes.items()}
    tower = build_tower(Builder(META, dtypes=stored), published(tmp_path, kind), text_size(kind))
    assert {piece.name: piece.shape for weight in tower.weights for piece in weight.pieces} == shapes


def tokens_in_transformers(kind, settings, width, height):
    processor_class = image_processor_class(kind)
    if kind == "gemma4":
        fit = sys.modules[processor_class.__module__].get_aspect_ratio_preserving_size
        return math.prod(fit(height, width, 16, 280 * 9, 3)) // 48**2
    count = processor_class(**settings).get_number_of_image_patches(height, width)
    return count * 144 if kind == "llama4" else count // 4


@pytest.mark.parametrize("count", [100, exhaustive_only(5000)])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [*((kind, {}) for kind in KINDS), ("llama4", {"resize_to_max_canvas": True}), ("qwen3_5", {"max_pixels": 100_000})],
)
def test_any_size_gets_the_tokens_that_transformers_gives_it_or_is_refused_by_both(tmp_path, kind, settings, count):
    vision = published(tmp_path, kind, settings=settings)
    for size in sizes_of_images(count):
        try:
            expected = tokens_in_transformers(kind, copy.deepcopy(PUBLISHED_TOWERS[kind][1]) | settings, *size)
        except ValueError:
            with pytest.raises(ValueError, match="200 times"):
                vision.layout(*size)
        else:
            assert 0 < vision.layout(*size).tokens == expected <= vision.most_tokens, size


@pytest.mark.parametrize("kind", KINDS)
def test_the_tiles_of_tiny_and_thin_pictures_hold_their_tokens(tmp_path, kind):
    vision = published(tmp_path, kind)
    token_side = {"qwen3_5": 32, "gemma4": 48}.get(kind, 28)
    thin = 200 if kind == "qwen3_5" else MAX_SIDE
    for size in [(1, 1), (thin, 1), (1, thin)]:
        tiles = vision.tiles(Image.new("RGB", size))
        assert sum(tile.width * tile.height for tile in tiles) == vision.layout(*size).tokens * token_side**2


@pytest.mark.parametrize(
    ("kind", "size", "one_layer"),
    [
        ("qwen3_5", (4096, 4096), {"depth": 1}),
        ("gemma4", (960, 672), {"num_hidden_layers": 1}),
        ("kimi_k25", (7168, 461), {"vt_num_hidden_layers": 1}),
        ("llama4", (336, 336), {"num_hidden_layers": 1}),
    ],
)
def test_the_largest_tile_fits_the_plan_and_is_never_read_on_the_host(tmp_path, monkeypatch, kind, size, one_layer):
    # As on a GPU, attention holds only its result.
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, scale: torch.empty_like(q))
    vision = published(tmp_path, kind, one_layer)
    tower = build_tower(Builder(META), vision, text_size(kind))
    for weight in tower.weights:
        weight.load(lambda piece: torch.empty(piece.local_shape, device="meta"))
    width, height = vision.tiles(Image.new("RGB", size))[0].size
    with pytest.importorskip("support.dry_run").Memory() as memory:
        for weight in tower.weights:
            memory.alive.add(weight.tensor.untyped_storage())
        embeddings, portions = finish(tower.encode([np.zeros((height, width, 3), np.uint8)]))
    assert embeddings.shape == (vision.layout(*size).tokens, text_size(kind))
    assert embeddings.dtype == torch.bfloat16
    assert max(portions) < 1e12
    planned = 2 * tower.peak_activations
    assert 0.7 * planned < memory.peak <= planned


@pytest.mark.parametrize(
    ("kind", "tower", "settings", "named"),
    [
        ("qwen3_5", {"deepstack_visual_indexes": [8]}, {}, "deepstack_visual_indexes"),
        ("qwen3_5", {"num_position_embeddings": 2000}, {}, "num_position_embeddings"),
        ("qwen3_5", {"num_heads": 64}, {}, "heads"),
        ("qwen3_5", {}, {"patch_size": 14}, "patch_size"),
        ("qwen3_5", {}, {"size": 224}, "size"),
        ("gemma4", {"use_clipped_linears": True}, {}, "use_clipped_linears"),
        ("gemma4", {"num_key_value_heads": 4}, {}, "num_key_value_heads"),
        ("gemma4", {"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type"),
        ("gemma4", {}, {"max_soft_tokens": 5000}, "max_soft_tokens"),
        ("kimi_k25", {"mm_projector_type": "mlp"}, {}, "mm_projector_type"),
        ("kimi_k25", {"merge_kernel_size": [2, 1]}, {}, "merge_kernel_size"),
        ("kimi_k25", {}, {"media_proc_cfg": {"fixed_output_tokens": 64}}, "fixed_output_tokens"),
        ("llama4", {"pixel_shuffle_ratio": 0.25}, {}, "pixel_shuffle_ratio"),
        ("llama4", {}, {"size": {"height": 448, "width": 448}}, "size"),
        ("llama4", {}, {"max_patches": 0}, "max_patches"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, kind, tower, settings, named):
    with pytest.raises(SplitfireError, match=named):
        published(tmp_path, kind, tower, settings)


def test_moonshots_names_for_the_settings_are_read(tmp_path):
    usual = published(tmp_path, "kimi_k25")
    tower = {"vt_hidden_size": 64, "vt_intermediate_size": 9, "vt_num_attention_heads": 2, "init_pos_emb_width": 5}
    limits = {"in_patch_limit": 99, "patch_limit_on_one_side": 20, "image_std": [1, 1, 1]}
    changed = published(tmp_path, "kimi_k25", tower, {"media_proc_cfg": limits})
    sizes = {"hidden_size": 64, "intermediate_size": 9, "num_attention_heads": 2, "pos_emb_width": 5}
    assert changed == replace(usual, **sizes, max_patches=99, max_side_patches=20, image_std=(1, 1, 1))


@pytest.mark.parametrize(
    ("kind", "name"), [("qwen3_5", "qwen3_5_think"), ("gemma4", "gemma4_v10"), ("llama4", "llama4")]
)
def test_the_marker_is_what_the_published_template_writes(tmp_path, kind, name):
    parts = [{"type": "text", "text": "before"}, {"type": "image"}, {"type": "text", "text": "after"}]
    (text,), _ = render_jinja_template([[{"role": "user", "content": parts}]], chat_template=template_source(name))
    assert f"before{published(tmp_path, kind).marker}after" in text
