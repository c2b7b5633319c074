"""The layout of Kimi K3's DSpark head. Its target here is a Llama, whose hidden states transformers can give."""

import pytest
import torch

from splitfire import SplitfireError
from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.draft import read_draft_config
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.specs import MlaSpec
from splitfire.kernels.verify import compare
from splitfire.protocol.request import Request, Sampling

from support.checkpoints import EMBEDDING_ROWS, edit_json, write_checkpoint
from support.engines import make_engine, make_kernels
from support.heads import guessing
from support.k3_dspark import dense_logits, write_dspark
from support.logits import PROMPT
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of
from support.spread import exhaustive_only


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"))


@pytest.mark.parametrize(
    ("kernels", "length", "layout"),
    [
        ("native", 60, None),
        ("torch", 2, None),
        exhaustive_only("torch", 60, "tp2 x pp2"),
        exhaustive_only("triton", 60, None),
    ],
)
def test_drafts_have_the_logits_of_a_dense_head(target, tmp_path, kernels, length, layout):
    head = write_dspark(tmp_path, 72, EMBEDDING_ROWS)
    layout = layout and LAYOUTS[layout]
    ranks = {"layout": layout, "rank_group": rank_group_of(layout.ranks, ThreadLauncher)} if layout else {}
    kernels = make_kernels(kernels, torch.float64 if layout else torch.float32)
    engine = make_engine(target, kernels, draft=tmp_path, sources=["eagle3"], step_tokens=40, **ranks)
    steps, _ = guessing(engine, Request("a", PROMPT[:length], 9, Sampling(temperature=0)))
    assert len(steps[0][1]) >= 4
    for tokens, guesses, logits in steps:
        expected = dense_logits(target, head, tokens, guesses)
        torch.testing.assert_close(logits[:, :EMBEDDING_ROWS], expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("fp8_kv", [False, exhaustive_only(True)])
def test_triton_folds_in_the_blocks_own_keys_once_however_a_row_is_split(fp8_kv):
    kernels = make_kernels("triton", torch.float16, fp8_kv=fp8_kv)
    compare(MlaSpec(70, 32, 16, 16, 16, has_other_keys=True), kernels, Workload(((600, 1), (3, 1)), padding=1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dflash_config": {"causal": True}}, "dflash_config.causal True is not supported"),
        ({"markov_head_type": "gated"}, "markov_head_type 'gated' is not supported"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"mask_token_id": EMBEDDING_ROWS}, "mask_token_id is beyond the vocabulary"),
        ({"draft_vocab_size": 100}, "draft_vocab_size differs"),
        ({"hidden_size": 64, "target_hidden_size": 64}, "a model of width 64"),
        ({"target_layer_ids": [0, 2]}, "this model has 2"),
        ({"model_type": "qwen3", "architectures": ["Qwen3DSparkModel"]}, "'Qwen3DSparkModel', but only"),
    ],
)
def test_a_head_that_cannot_run_is_refused_with_the_cause(target, tmp_path, changes, cause):
    write_dspark(tmp_path, 72, EMBEDDING_ROWS)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(SplitfireError, match=cause):
        read_draft_config(tmp_path, read_model_config(target))
