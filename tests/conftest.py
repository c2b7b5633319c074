"""Options, the order of the files, and the fixtures that many files share.

The process that hands tests to the others reads this file too. It needs no torch, so the fixtures import what they use.
"""

import contextlib
import gc
import os
import re
import resource
import shutil
from functools import cache

import pytest

from splitfire.gc_freeze import freeze_gc

from support.hosts import is_isolated
from support.servers import ENV, ROOT

# These files start first, in this order, so that no process is left to finish a long one alone. Files that often wait
# alternate with files that only compute, so that the cores stay busy.
SLOWEST = [
    "test_mooncake",
    "test_gpu_path",
    "test_real_agent",
    "test_binding",
    "test_failover",
    "test_binding_ranks",
    "test_models",
    "test_ranks",
    "test_binding_hybrids",
    "test_fleet",
    "test_out_of_memory",
    "test_gateways",
    "test_eagle",
    "test_lifecycle",
    "test_hybrids",
    "test_cli",
    "test_large_models",
    "test_dashboard",
    "test_api",
    "test_bundles",
    "test_speculation",
    "test_call_grammars",
    "test_agent_loops",
    "test_check",
    "test_tiers",
    "test_snapshots",
    "test_install",
    "test_parallel",
    "test_hub",
    "test_variants_compile",
    "test_mxfp4",
    "test_llm",
]


def pytest_addoption(parser):
    parser.addoption("--calls", type=int, help="how many tool calls to sample from the real model")
    parser.addoption("--exhaustive", action="store_true", help="run every seed, position, layout and pair of features")


def pytest_configure():
    # Engines that tests have finished with keep some sockets, which add up to more than the usual limit of 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    # Under the usual policy a thread that wakes takes the core at once. With more ranks than cores, gloo's threads then
    # spin on a lock that the interrupted thread holds. Child processes inherit this policy.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection():
    """Set torch up before any test's module is imported."""
    gc.disable()  # until the imports are done, since they leave little to collect
    import torch

    if not torch.cuda.is_available():
        for environment in (os.environ, ENV):
            environment.setdefault("TRITON_INTERPRET", "1")
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    """Mooncake listens on every interface, so its tests run only when asked for where there is none but loopback."""
    if config.option.markexpr != "mooncake" or not is_isolated():
        items[:] = [item for item in items if not item.get_closest_marker("mooncake")]
    if not config.getoption("exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    for item in items:
        if "real" in item.fixturenames or re.search(r"\bgranite\b", item.name):  # or Granite's chat template
            item.add_marker("downloads")
    places = {name: place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    freeze_gc()  # or the collector walks all of torch and transformers again and again
    gc.enable()


@pytest.fixture(scope="session")
def exhaustive(pytestconfig):
    """Whether a test that loops over many cases should take them all, and not only a spread."""
    return pytestconfig.getoption("exhaustive")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the digests of throw-away checkpoints out of the user's cache, but shares the hub's downloads."""
    from huggingface_hub.constants import HF_HOME

    settings = {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    os.environ.update(settings)
    ENV.update(settings)


def write_llama(folder, **overrides):
    import torch

    from support.checkpoints import write_checkpoint

    return write_checkpoint(folder, dtype=torch.bfloat16, **overrides)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama whose weights are exact in BF16."""
    return write_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """Like `tiny`, with a context so long that a request can run for as long as a test needs."""
    return write_llama(tmp_path_factory.mktemp("roomy"), max_position_embeddings=65536)


@pytest.fixture(scope="session")
def expected(roomy):
    """What one undisturbed engine gives in float64, for the arguments of `Endpoint.stream`."""
    import torch

    from splitfire.protocol.request import Request, Sampling

    from support.engines import make_engine, make_kernels, run

    engine = make_engine(roomy, make_kernels("torch", torch.float64), kv_tokens=4096)
    sampling, longest = Sampling(7, presence_penalty=0.5), {}

    def answer(prompt, count):
        """A shorter answer is the start of a longer one, so only the longest so far is computed and kept."""
        if len(longest.get(key := tuple(prompt), ())) < count:
            longest[key] = run(engine, [Request("a", prompt, count, sampling)])["a"].tokens
        return longest[key][:count]

    return answer


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of `tiny` to damage."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def real():
    from support.checkpoints import REAL_MODEL, download

    return download(REAL_MODEL)


@pytest.fixture(scope="session")
def shared():
    """The folder of published files and captured requests. Only tests whose point is to read those may use it."""
    path = ROOT.parent / "shared"
    if not any(path.glob("*")):
        pytest.skip("the shared reference material is not beside this checkout")
    return path


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    """Gives a folder, without weights, for the name of a chat template."""
    from support.templates import template_source, write_text_model

    return cache(lambda name: write_text_model(tmp_path_factory.mktemp("text"), template_source(name)))
