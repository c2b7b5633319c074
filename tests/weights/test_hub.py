"""Models and bundles by their hub names, through the hub's own client."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from splitfire.bundle.convert import compress

from support.checkpoints import edit_json, write_checkpoint
from support.engines import make_engine, make_kernels
from support.folders import contents, quietly
from support.heads import write_head
from support.hub import NAME, hub_of
from support.logits import every_logprob
from support.servers import SPLITFIRE, serve

WEIGHTS = "model.safetensors"


def locate(function, hub):
    """The client reads its settings when it is imported, so this takes a process."""
    code = f"from splitfire.checkpoint import hub; print(hub.{function}({NAME!r}))"
    result = subprocess.run([sys.executable, "-c", code], env=hub.env, capture_output=True, text=True, timeout=120)
    return Path(result.stdout.strip()) if result.returncode == 0 else result.stderr


def test_a_bundle_is_served_and_restored_by_its_name(tmp_path):
    folder = write_checkpoint(tmp_path / "model", dtype=torch.bfloat16, shard_size="100KB")
    (folder / "README.md").write_text("A card")
    compress(folder, tmp_path / "bundle", quietly)
    tokens, _ = every_logprob(make_engine(folder, make_kernels("native", torch.bfloat16)), [5, 6, 7], 8)
    with hub_of(tmp_path / "bundle", tmp_path / "home") as hub:
        with serve(NAME, "--device", "cpu", env=hub.env) as server:
            body = {"prompt": [5, 6, 7], "max_tokens": 8, "seed": 1, "ignore_eos": True, "return_token_ids": True}
            assert server.call("/v1/completions", body)[1]["choices"][0]["token_ids"] == tokens[3:]
        subprocess.run([*SPLITFIRE, "decompress", NAME, tmp_path / "back"], env=hub.env, check=True, timeout=120)
    assert contents(tmp_path / "back") == contents(folder)
    assert len(hub.downloads) == len(set(hub.downloads))


@pytest.mark.parametrize(
    ("function", "lost"),
    [("locate_text", "generation_config.json"), ("locate", "generation_config.json"), ("locate", WEIGHTS)],
)
def test_a_download_that_failed_part_way_is_finished_next_time(tiny, tmp_path, function, lost):
    wanted = {name: data for name, data in contents(tiny).items() if function == "locate" or name != WEIGHTS}
    with hub_of(tiny, tmp_path) as hub:
        hub.refused = {lost}
        assert "downloading it failed" in locate(function, hub)
        hub.refused = set()
        assert contents(folder := locate(function, hub)) == wanted
    assert locate(function, hub) == folder  # with no hub to ask


def test_an_offline_gateway_takes_files_that_another_program_cached(tiny, tmp_path):
    with hub_of(tiny, tmp_path) as hub:
        hub.env["HF_HUB_OFFLINE"] = "1"
    cache = tmp_path / "hub" / f"models--{NAME.replace('/', '--')}"
    folder = shutil.copytree(tiny, cache / "snapshots" / hub.head, ignore=shutil.ignore_patterns("model.*"))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(hub.head)
    assert locate("locate_text", hub) == folder


@pytest.mark.parametrize("is_bundle", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_an_earlier_releases_download_gets_its_settings_for_images(folder, tmp_path, is_bundle):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": {}}))
    (folder / "preprocessor_config.json").write_text("{}")
    if is_bundle:
        compress(folder, folder := tmp_path / "bundle", quietly)
    with hub_of(folder, tmp_path / "home") as hub:
        cache = tmp_path / "home/hub" / f"models--{NAME.replace('/', '--')}"
        earlier = shutil.copytree(folder, cache / "snapshots" / hub.head, ignore=shutil.ignore_patterns("prepro*"))
        (cache / "refs").mkdir()
        (cache / "refs/main").write_text(hub.head)
        hub.refused = {"preprocessor_config.json"}
        assert locate("locate", hub) == earlier
        hub.refused = set()
        assert contents(locate("locate", hub)) == contents(folder)
    assert hub.downloads == ["preprocessor_config.json"]


def serve_error(hub, model, draft):
    command = [*SPLITFIRE, "serve", model, "--draft", draft, "--device", "cpu", "--port", "0"]
    result = subprocess.run(command, env=hub.env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    return result.stderr


def test_an_unsupported_draft_head_is_refused_before_any_weights_are_downloaded(tiny, tmp_path):
    write_head(head := tmp_path / "head", "speculators")
    edit_json(head / "config.json", speculators_model_type="dflash")
    with hub_of(head, tmp_path / "head's home") as hub:
        assert "is a draft of type 'dflash'" in serve_error(hub, tiny, NAME)
        assert hub.downloads == ["config.json"]
    with hub_of(tiny, tmp_path / "model's home") as hub:
        assert "is a draft of type 'dflash'" in serve_error(hub, NAME, head)
        assert WEIGHTS not in hub.downloads


def test_a_draft_head_that_fits_is_downloaded(tiny, tmp_path):
    write_head(head := tmp_path / "head", "speculators")
    with hub_of(head, tmp_path / "home") as hub:
        command = [*SPLITFIRE, "plan", tiny, "--draft", NAME, "--gpus", "1xH100"]
        subprocess.run(command, env=hub.env, check=True, capture_output=True, timeout=120)
    assert hub.downloads == ["config.json", WEIGHTS]


def test_a_download_keeps_to_one_revision(tiny, tmp_path):
    with hub_of(tiny, tmp_path / "home") as hub:
        hub.then = write_checkpoint(tmp_path / "newer", seed=1)
        assert contents(locate("locate", hub)) == contents(tiny)


def test_a_mirror_with_a_stale_description_still_gives_the_model(tiny, tmp_path):
    with hub_of(tiny, tmp_path / "home") as hub:
        hub.described_commit = "f" * 40
        assert contents(locate("locate", hub)) == contents(tiny)
