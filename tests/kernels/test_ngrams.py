"""The n-gram kernels against their reference, and the compressed vocabulary against llama.cpp's."""

import pytest
import torch

from splitfire import SplitfireError
from splitfire.checkpoint.ngrams import bucket_counts, compressed_ids
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.specs import NgramSpec
from splitfire.kernels.verify import compare

from support.deepseek_v41 import TEXT_CONFIG, fixed_tokenizer
from support.engines import TRITON_HALF, make_kernels
from support.llama_cpp import open_record


@pytest.mark.parametrize("dtype", [TRITON_HALF, torch.float32], ids=str)
def test_triton_matches_the_reference(dtype):
    workload = Workload(((0, 4), (70, 1)), padding=1)
    compare(NgramSpec(longest=4, heads=3, head_size=96, hidden_size=1100), make_kernels("triton", dtype), workload)


def test_the_heads_fill_the_published_tables():
    assert list(map(sum, bucket_counts(16_000_000, layers=2, heads=24))) == [384_006_168, 384_016_682]


def test_tokens_are_merged_as_llama_cpp_merges_them(tmp_path):
    fixed_tokenizer().save(str(tmp_path / "tokenizer.json"))
    vocab_size, compressed_size = TEXT_CONFIG["vocab_size"], TEXT_CONFIG["engram_compressed_vocab_size"]
    assert (
        compressed_ids(tmp_path, vocab_size, compressed_size)
        == open_record("deepseek_v41").get_tensor("token_map").tolist()
    )
    with pytest.raises(SplitfireError, match="use the model's published tokenizer"):
        compressed_ids(tmp_path, vocab_size, compressed_size + 1)
    assert compressed_ids(tmp_path, vocab_size + 2, compressed_size)[vocab_size:] == [0, 0]
