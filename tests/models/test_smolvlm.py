"""SmolVLM, with its real weights, says what transformers says about pictures that the test draws."""

import json

import pytest
import torch

from splitfire import LLM

from support.checkpoints import download
from support.image_requests import user
from support.pictures import circle, saved, shapes
from support.spread import exhaustive_only
from support.vision import oracle_inputs, oracle_logits_with_images, vision_oracle

QUESTION = "What colour is the circle?"


def with_longest_edge(folder, longest_edge):
    for path in download("HuggingFaceTB/SmolVLM-256M-Instruct").iterdir():
        (folder / path.name).symlink_to(path)
    settings_path = folder / "preprocessor_config.json"
    settings = json.loads(settings_path.read_text())
    settings_path.unlink()
    settings_path.write_text(json.dumps(settings | {"size": {"longest_edge": longest_edge}}))
    return folder


@pytest.mark.downloads
@pytest.mark.timeout(2400)  # at the published size, each picture takes a core minutes
@pytest.mark.parametrize("longest_edge", [512, exhaustive_only(2048)])  # one tile, and the published thirteen
def test_greedy_tokens_match_float32_transformers(tmp_path, longest_edge):
    folder = with_longest_edge(tmp_path, longest_edge)
    turns = [[saved(circle("red")), QUESTION]]
    if longest_edge > 512:
        turns += [[saved(circle("blue"), "JPEG"), QUESTION], ["Describe this.", saved(shapes(640, 200), "WEBP")]]
        turns += [[saved(circle("red")), saved(circle("blue")), "What has changed?"]]
    answers = []
    with LLM(folder) as llm:
        for parts in turns:
            result = llm.chat([user(*parts)], temperature=0, max_tokens=24)
            inputs = oracle_inputs(folder, parts)
            assert result.usage.prompt_tokens == inputs["input_ids"].shape[1]
            logits = oracle_logits_with_images(folder, inputs, result.token_ids[:-1])[-len(result.token_ids) :]
            if torch.cuda.is_available():  # a GPU computes in BF16, and so may take the other side of a near tie
                assert (logits.amax(dim=1) - logits[range(len(logits)), result.token_ids]).max() < 0.25
            else:
                assert result.token_ids == logits.argmax(dim=1).tolist()
            answers.append(result.text.lower())
    vision_oracle.cache_clear()
    assert all(colour in answer for colour, answer in zip(["red", "blue"], answers, strict=False))
