"""`splitfire plan`, and the layout that `serve` picks by the same rule."""

import json
from types import SimpleNamespace

import pytest
import torch

from splitfire import SplitfireError
from splitfire.engine.setup import placing
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start, WorkerInfo, WorkerOptions

from support.configs import write_config
from support.plans import plan

GIB = 1 << 30


def test_kimi_fits_eight_h100s_only_with_stages(tmp_path):
    found = json.loads(plan(write_config(tmp_path, "Kimi-K2.5"), "8xH100", "--json"))
    assert found["kv_bytes"] >= 40 * GIB and found["kv_tokens"] >= 300_000 and found["stage_imbalance"] <= 0.1
    assert found["kv_bytes"] == (found["kv_tokens"] + 64) * 61 * 576 * 2 * found["tp"]
    assert found["layouts"][0]["tp"] == 8 and found["layouts"][0]["kv_tokens"] < found["kv_tokens"] / 3


def test_kimi_with_fp8_kv_and_replicas(tmp_path):
    """A token takes a byte for each of 512 latent values, a scale, and a rope key of 64 BF16 values, in 61 layers."""
    config = write_config(tmp_path, "Kimi-K2.5")
    assert json.loads(plan(config, "8xH100", "--json", "--kv-dtype", "fp8"))["kv_tokens"] >= 550_000
    found = json.loads(plan(config, "8xH200", "--json", "--kv-dtype", "FP8"))
    layouts = {layout["flags"]: layout for layout in found["layouts"]}
    replicated = layouts["--dp 8"]
    assert replicated["kv_tokens"] >= 8_000_000 > 4 * layouts["--tp 8"]["kv_tokens"]
    assert replicated["kv_bytes"] == (replicated["kv_tokens"] + 8 * 64) * 61 * (512 + 4 + 128)
    assert (
        0 <= 8 * found["gpu_bytes"] - sum(replicated[f"{part}_bytes"] for part in ("weights", "overhead", "kv")) < GIB
    )
    assert found["flags"] == "--dp 4 --tp 2 --ep 8"


@pytest.mark.parametrize(
    ("options", "info", "cause"),
    [
        (WorkerOptions(layout=Layout(dp=2)), WorkerInfo(), "this model has none: use --workers"),
        (WorkerOptions(layout=Layout(dp=2)), WorkerInfo(auto_role=True), "--role auto does not go with --dp"),
        (WorkerOptions(layout=Layout(dp=2), ray="auto"), WorkerInfo(other_gateway_ports=[1]), "--gateway-processes"),
    ],
)
def test_replicas_are_refused_where_they_cannot_work(tiny, options, info, cause):
    with pytest.raises(SplitfireError, match=cause):
        placing.place_worker(Start(str(tiny), 0, [], options, info))


@pytest.mark.parametrize(
    ("layout", "ranks", "width", "expert_groups"),
    [
        (Layout(dp=8), 8, 1, 8),
        (Layout(dp=8, ep=8), 8, 1, 8),
        (Layout(dp=2, ep=8), 8, 4, 8),
        (Layout(2, 3, 2, 4), 24, 2, 2),
    ],
    ids=str,
)
def test_replicas_and_groups_of_experts_share_their_ranks(layout, ranks, width, expert_groups):
    layout.check()
    assert (layout.ranks, layout.width, layout.expert_groups) == (ranks, width, expert_groups)
    replicas = [layout.ranks_of(replica) for replica in range(layout.dp)]
    assert sorted(rank for replica in replicas for rank in replica) == list(range(ranks))
    assert [replica[0] for replica in replicas] == list(layout.leaders)
    with pytest.raises(SplitfireError, match="--dp 3 times --tp 1 and --ep 8"):
        Layout(dp=3, ep=8).check()


def test_scout_on_two_h200s(tmp_path):
    found = json.loads(plan(write_config(tmp_path, "Llama-4-Scout-17B-16E-Instruct"), "2xh200", "--json"))
    assert found["kv_bytes"] >= 70 * GIB and found["flags"] == "--tp 2"
    assert 0 <= 2 * found["gpu_bytes"] - sum(found[f"{part}_bytes"] for part in ("weights", "overhead", "kv")) < GIB


def test_the_table_shows_what_fits_and_why_the_rest_does_not(real):
    table = plan(real, "6x24GiB")
    assert "Recommended: --tp 3 --pp 2" in table and "*  --tp 3 --pp 2" in table
    assert "--tp 6: the model's 9 attention heads cannot be divided among 6 ranks" in table


@pytest.mark.parametrize(
    ("gpus", "cause"),
    [("8xH9000", "'H9000' is unknown"), ("0xH100", "should be a count"), ("8", "unknown"), ("2x1GB", "no layout fits")],
)
def test_bad_gpus(real, gpus, cause):
    with pytest.raises(SplitfireError, match=cause):
        plan(real, gpus)


@pytest.mark.parametrize(
    ("device", "workers", "layout"),
    [("auto", 1, Layout(3, 2)), ("cuda", 2, Layout(3)), ("auto", 6, Layout()), ("cuda:1", 1, Layout())],
)
def test_serve_picks_a_layout_for_its_share_of_the_gpus_and_says_which(
    real, monkeypatch, caplog, device, workers, layout
):
    monkeypatch.setattr(placing, "choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=24 * GIB))
    picked, launcher = placing.place_worker(
        Start(str(real), 0, [], WorkerOptions(device), WorkerInfo(share=(0, workers)))
    )
    assert picked == layout and len({place.device for place in launcher.places}) == layout.ranks
    assert (f"Using {layout} on" in caplog.text) == (layout.ranks > 1)
