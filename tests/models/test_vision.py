"""Each kind of vision tower, with its preprocessing, against transformers on the same image files."""

import functools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from splitfire.layers.builder import Builder
from splitfire.protocol.request import Request, Sampling
from splitfire.towers import build_tower, encoder
from splitfire.vision.read import read_vision
from splitfire.weights.inventory import Inventory

from support.engines import make_engine, make_kernels, run
from support.pictures import saved, shapes
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of
from support.record_pixels import RECORDED, recorded_levels
from support.spread import exhaustive_only
from support.vision import (
    VISION_MODELS,
    VISION_VARIANTS,
    VISION_VOCAB,
    finish,
    images_in,
    oracle_inputs,
    oracle_logits_with_images,
    vision_oracle,
)

FILES = [saved(shapes(150, 97)), saved(shapes(41, 120, seed=1), "JPEG"), saved(shapes(64, 64, seed=2))]
PARTS = ["Compare this ", FILES[0], " with the next two, and say what has changed. ", FILES[1], FILES[2], "Well?"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: (VISION_MODELS | VISION_VARIANTS)[name](tmp_path_factory.mktemp(name)))


def assert_matches_transformers(folder, engine, parts=PARTS, count=4):
    inputs = oracle_inputs(folder, parts)
    prompt = inputs["input_ids"][0].tolist()
    images = images_in(folder, prompt, [part for part in parts if isinstance(part, bytes)])
    request = Request("a", prompt, count, Sampling(1), logprobs=VISION_VOCAB, score_prompt=True, images=images)
    answer = run(engine, [request])["a"]
    assert answer.error is None
    rows = [[value for _, value in sorted(entry.top)] for entry in answer.prompt_logprobs + answer.logprobs]
    expected = oracle_logits_with_images(folder, inputs, answer.tokens[:-1]).log_softmax(dim=1)
    assert expected.std() > 1
    torch.testing.assert_close(torch.tensor(rows), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("kernels", "step_tokens"), [("native", 37), exhaustive_only("torch", 256)])
@pytest.mark.parametrize("name", [*VISION_MODELS, *map(exhaustive_only, VISION_VARIANTS)])
def test_logits_match_transformers(checkpoint, name, kernels, step_tokens):
    folder = checkpoint(name)
    engine = make_engine(folder, make_kernels(kernels, torch.float32), step_tokens=step_tokens, vocab_size=VISION_VOCAB)
    assert_matches_transformers(folder, engine)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", VISION_MODELS)
def test_logits_match_transformers_on_triton(checkpoint, name):
    engine = make_engine(checkpoint(name), make_kernels("triton", torch.float32), vocab_size=VISION_VOCAB)
    assert_matches_transformers(checkpoint(name), engine, PARTS[:3], count=2)


@pytest.mark.parametrize("name", [name if name == "qwen3_5" else exhaustive_only(name) for name in VISION_MODELS])
def test_logits_match_transformers_on_four_ranks(checkpoint, name):
    ranks = {"layout": LAYOUTS["tp2 x pp2"], "rank_group": rank_group_of(4, ThreadLauncher)}
    engine = make_engine(checkpoint(name), make_kernels("torch", torch.float64), vocab_size=VISION_VOCAB, **ranks)
    assert_matches_transformers(checkpoint(name), engine)


@pytest.mark.parametrize("name", VISION_MODELS)
def test_an_image_of_any_shape_is_written_as_transformers_writes_it(checkpoint, name):
    folder = checkpoint(name)
    vision = read_vision(folder / "config.json")
    tokenizer = vision_oracle(folder)[1].tokenizer
    for size in [(5, 5), (32, 32), (33, 31), (97, 96), (300, 7), (9, 200), (500, 333), (257, 640)]:
        layout = vision.layout(*size)
        written = vision.marker.replace(vision.placeholder, layout.text)
        text = f"<|begin|><|turn|>user\n{written}<|end|>\n<|turn|>assistant\n"
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == oracle_inputs(folder, [saved(shapes(*size))])["input_ids"][0].tolist()
        assert ids.count(vision.token_id) == layout.tokens <= vision.most_tokens
    assert 9 <= vision.layout(100, 40).tokens <= 30


def embeddings_of(folder, dtype):
    inventory = Inventory.read(folder)
    tensors = load_file(folder / "model.safetensors")
    tower = build_tower(Builder(make_kernels("torch", dtype), dtypes=inventory.dtypes), inventory.vision, 64)
    for weight in tower.weights:
        weight.load(lambda piece: piece.cut_from(tensors[piece.name]))
    return finish(tower.encode([np.array(tile) for tile in inventory.vision.tiles(shapes(150, 97))]))[0].float()


@pytest.mark.parametrize("name", VISION_MODELS)
def test_small_portions_change_nothing(checkpoint, name, monkeypatch):
    whole = embeddings_of(checkpoint(name), torch.float32)
    monkeypatch.setattr(encoder, "_CPU_PATCHES", 11)
    torch.testing.assert_close(embeddings_of(checkpoint(name), torch.float32), whole, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_half_precision_is_close(checkpoint, name, dtype, tolerance):
    exact = embeddings_of(checkpoint(name), torch.float32)
    assert 0 < (embeddings_of(checkpoint(name), dtype) - exact).norm() / exact.norm() < tolerance


@pytest.mark.parametrize("name", ["kimi_k25", "llama4"])
def test_torchvision_would_change_only_the_rounding_of_pixels(checkpoint, name):
    differences = np.abs(recorded_levels(checkpoint(name)).astype(int) - np.load(RECORDED)[name])
    assert differences.max() <= 2
    assert differences.mean() < 0.05
