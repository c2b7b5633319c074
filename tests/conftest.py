import os
import shutil
from functools import cache

import pytest
import torch

from support.checkpoints import REAL_MODEL, download, write_checkpoint
from support.servers import ENV, ROOT
from support.templates import template_source, write_text_model


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the digests of throw-away checkpoints out of the user's cache, but shares the hub's downloads."""
    from huggingface_hub.constants import HF_HOME

    settings = {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    os.environ.update(settings)
    ENV.update(settings)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama whose weights are exact in BF16."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), dtype=torch.bfloat16)


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of `tiny` to damage."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def real():
    return download(REAL_MODEL)


@pytest.fixture(scope="session")
def shared():
    if not (path := ROOT.parent / "shared").is_dir():
        pytest.skip("the shared reference material is not beside this checkout")
    return path


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    """Gives a folder, without weights, for the name of a chat template."""
    return cache(lambda name: write_text_model(tmp_path_factory.mktemp("text"), template_source(name)))
