"""Compares an engine with the records of llama.cpp in `tests/data/llama_cpp`, where their scripts are too."""

from pathlib import Path

import torch
from safetensors import safe_open

from splitfire.protocol.request import Request, Sampling

from support.heads import guessing
from support.logits import every_logprob


def open_record(name):
    return safe_open(Path(__file__).parents[1] / f"data/llama_cpp/{name}.safetensors", "pt")


def assert_logits_match(name, engine, tokens=200):
    """A record has only each position's first logits, so both sides are compared less their mean."""
    record = open_record(name)
    expected = record.get_tensor("logits")[:tokens]
    found = every_logprob(engine, record.get_tensor("ids")[:tokens].tolist(), count=1)[1][:, : expected.shape[1]]
    assert expected.std() > 0.5
    torch.testing.assert_close(found - found.mean(1, True), expected - expected.mean(1, True), atol=2e-4, rtol=0)


def assert_drafts_match(name, engine, length):
    record = open_record(name)
    request = Request("a", record.get_tensor("ids")[:length].tolist(), 9, Sampling(temperature=0))
    tokens, guesses, logits = guessing(engine, request)[0][0]
    expected = record.get_tensor(f"drafts after {length}")[: len(guesses)]
    assert len(tokens) == length + 1 and len(guesses) >= 4
    torch.testing.assert_close(logits[:, : expected.shape[1]], expected, atol=2e-4, rtol=0)
