"""The engine has no race on a pretend asynchronous GPU, and has one as soon as any wait is taken away."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

from splitfire.kernels.memory import DeviceMemory
from splitfire.kernels.streams import CudaStreams
from splitfire.kv import memory

from support import async_scenarios as scenarios
from support.async_clocks import Fault, Trial, host
from support.async_device import async_device
from support.async_sites import find_sites
from support.binding import values
from support.engines import make_engine, make_kernels, run
from support.heads import write_head

EARLY_RESULT = Fault("steps write, then host read")
EARLY_SAVE = Fault("steps write, then copies read", "pages")
EARLY_LOAD = Fault("steps write, then copies write", "pages")
UNFINISHED_LOAD = Fault("copies write, then steps read", "pages")
EARLY_WEIGHTS = Fault("steps write, then copies write")
EARLY_MESSAGE = Fault("link write, then steps read")
RUNNING_AHEAD = Fault("a stage is two passes ahead of its device")
TOWER_AHEAD = Fault("the tower is two portions ahead of its device")

# For each call that waits, or records what is waited for: a scenario that needs it, and the fault without it.
WAITS = {
    "Download.__init__: record_event": (scenarios.overlapped_steps, EARLY_RESULT),
    "Download.wait: synchronize": (scenarios.overlapped_steps, EARLY_RESULT),
    "LaunchedStep.outcomes: wait": (scenarios.overlapped_steps, EARLY_RESULT),
    "_CudaEvent.synchronize: synchronize": (scenarios.overlapped_steps, EARLY_RESULT),
    "PendingDrafts.reveal: wait": (scenarios.eagle_drafts, EARLY_RESULT),
    "Runner._sample: fence": (scenarios.host_tier, EARLY_SAVE),
    "Engine.fence: fence": (scenarios.head_catching_up, EARLY_SAVE),
    "KvTransfers.dispatch: fence": (scenarios.head_catching_up, EARLY_SAVE),
    "PageMemory.fence: record_event": (scenarios.head_catching_up, EARLY_SAVE),
    "wait_for: synchronize": (scenarios.head_catching_up, EARLY_SAVE),
    "KvTransfers._queue: wait_for": (scenarios.host_tier, EARLY_SAVE),
    "KvTransfers._read: wait_for": (scenarios.host_tier, EARLY_LOAD),
    "Engine._abandon: fence": (scenarios.abandoned_step, EARLY_LOAD),
    "Engine._abandon: wait_for": (scenarios.abandoned_step, EARLY_LOAD),
    "KvExport.next: wait_for": (scenarios.pages_for_a_peer, EARLY_SAVE),
    "CudaStreams.copy_stream: record_event": (scenarios.host_tier, UNFINISHED_LOAD),
    "CudaStreams.copy_stream: synchronize": (scenarios.host_tier, UNFINISHED_LOAD),
    "PageMemory.copy: copy_stream": (scenarios.host_tier, UNFINISHED_LOAD),
    "PageMemory.copy_runs: copy_stream": (scenarios.handoff_to_two_ranks, UNFINISHED_LOAD),
    "PageMemory.copy_page_runs: copy_stream": (scenarios.snapshots_of_two_ranks, Fault("copies read, then host write")),
    "DraftRunner.extend_kv: wait_for_all": (scenarios.pages_of_two_ranks, EARLY_SAVE),
    "StageRunner.run: fence": (scenarios.pipeline, RUNNING_AHEAD),
    "StageRunner.run: wait_for": (scenarios.pipeline, RUNNING_AHEAD),
    "ImageEncoder.advance: record_event": (scenarios.images, TOWER_AHEAD),
    "ImageEncoder.advance: wait_for": (scenarios.images, TOWER_AHEAD),
    "PipelineLinks.send: finish": (scenarios.pipeline, Fault("two messages in flight")),
    "PipelineLinks.receive_into: finish": (scenarios.pipeline, EARLY_MESSAGE),
    "finish: wait": (scenarios.pipeline, EARLY_MESSAGE),
    "WeightPrefetcher._read_ahead: record_event": (scenarios.compressed_weights, EARLY_WEIGHTS),
    "WeightPrefetcher._copy: synchronize": (scenarios.compressed_weights, EARLY_WEIGHTS),
    "WeightPrefetcher._copy: copy_stream": (scenarios.compressed_weights, Fault("copies write, then steps read")),
}

# For each call that takes a host buffer: a scenario, and the fault if the buffer is used again before its copy ends.
BUFFERS = {
    "Packet.__init__: host_buffer": (scenarios.overlapped_steps, "steps read, then host write"),
    "Download.__init__: download": (scenarios.overlapped_steps, "steps write, then host read"),
    "Tower.upload: host_buffer": (scenarios.images, "steps read, then host write"),
    "PageMemory.staging: host_buffer": (scenarios.pages_for_a_peer, "copies read, then host write"),
    "Shards.in_batches: staging": (scenarios.pages_for_a_peer, "copies read, then host write"),
    "Shard._stage: staging": (scenarios.pages_of_two_ranks, "copies read, then host write"),
    "WeightPrefetcher._copy: host_buffer": (scenarios.compressed_weights, "copies read, then host write"),
}

EXEMPT = {
    "GraphCapturer._on_capture_stream: wait_stream": "test_graphs.py has both",
    "DeviceMemory.free: synchronize": "it has a test of its own here",
    "CudaStreams.host_buffer: pin_memory": "its callers are in BUFFERS",
    "plan_expanded: host_buffer": "only GPU kernels use it; the buffer is new, and is not touched after its upload",
    "ImageEncoder._encode: download": "the host never reads the copy, and sends it back on the stream that wrote it",
    "_nccl_reduce: finish": "the collective is on the caller's stream, so that is in order without a wait",
    "_nccl_gather: finish": "the collective is on the caller's stream, so that is in order without a wait",
    "nccl_all_gather: finish": "the collective is on the caller's stream, so that is in order without a wait",
    "nccl_reduce_scatter: finish": "the collective is on the caller's stream, so that is in order without a wait",
    "gloo_all_to_all: finish": "only CPUs use it",
    "Lockstep._watch: wait": "it waits for a thread",
    "_wait_for_starter.serve_link: wait": "it waits for a thread",
    "try_master: wait": "it waits for a process",
    "start_ranks.watch: wait": "it waits for a process",
    "main.deliver: wait": "it waits for a thread",
    "_Segment._read: wait": "it waits for a thread",
    "Timer._times_on_gpu: synchronize": "only `splitfire check` uses it, to read its timers",
    "finish_work: synchronize": "only `splitfire check` uses it, between measurements",
    "Subject.tidy_up: synchronize": "only `splitfire check` uses it, to learn whether the device still works",
}

SITES = find_sites()


def sites_in(table):
    return [pytest.param(site, id=site.name) for site in SITES if site.name in table]


@pytest.fixture(scope="module")
def expected(tiny):
    return run(make_engine(tiny, make_kernels("torch", torch.float64)), scenarios.REQUESTS)


@pytest.fixture(scope="module")
def play(tiny, expected, tmp_path_factory):
    """Gives a function that runs a scenario as a trial, and checks its answers."""

    def play(scenario, trial):
        with device.running(trial):
            answers = scenario(device, head)
        for name, answer in answers.items():
            assert (answer.tokens, answer.finish) == (expected[name].tokens, expected[name].finish)
            assert values(answer) == pytest.approx(values(expected[name]), abs=1e-9)
        return trial

    head = tmp_path_factory.mktemp("head")
    write_head(head, "speculators", aux_layers=[0, 1, 2], kv_heads=2)
    with async_device(tiny) as device:
        yield play


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_the_engine_has_no_race(play, scenario):
    assert not play(scenario, Trial()).faults


def test_every_wait_and_buffer_in_the_source_is_listed():
    """If this fails, add the new call to WAITS or BUFFERS with a scenario that needs it."""
    assert {site.name for site in SITES} == WAITS.keys() | BUFFERS.keys() | EXEMPT.keys()


@pytest.mark.parametrize("site", sites_in(WAITS))
def test_each_wait_is_needed(play, site):
    scenario, fault = WAITS[site.name]
    assert fault in play(scenario, Trial(skipped=site)).faults


@pytest.mark.parametrize("site", sites_in(BUFFERS))
def test_no_buffer_may_be_used_again_before_its_copy_has_ended(play, site):
    """The site gets a ring of one buffer, and the copy stream hands buffers back without waiting."""
    scenario, kind = BUFFERS[site.name]
    trial = Trial(skipped=site_named("CudaStreams.copy_stream: synchronize"), recycled=site)
    with contextlib.suppress(AssertionError):  # overwritten results also make wrong answers
        play(scenario, trial)
    assert Fault(kind, "recycled") in trial.faults


def test_a_result_buffer_for_each_step_in_flight_would_be_enough(play):
    """So the ring of one fails for being one entry short, and not for being a ring."""
    trial = play(scenarios.overlapped_steps, Trial(recycled=site_named("Download.__init__: download"), ring_entries=2))
    assert trial.rings and not trial.faults


def site_named(name):
    return next(site for site in SITES if site.name == name)


def test_saves_and_loads_queue_on_different_streams(play, monkeypatch):
    streams = {"save": set(), "load": set()}

    def copy_rows(source, origins, target, *others, copy_rows=memory.copy_rows):
        is_load = vars(target.untyped_storage()).get("memory") == "pages"
        streams["load" if is_load else "save"].add(host().stream)
        copy_rows(source, origins, target, *others)

    monkeypatch.setattr(memory, "copy_rows", copy_rows)
    assert not play(scenarios.host_tier, Trial()).faults
    assert len(streams["save"]) == len(streams["load"]) == 1 and streams["save"] != streams["load"]


def test_page_copies_are_named_for_a_profiler(play):
    assert "copy pages" in play(scenarios.head_catching_up, Trial()).ranges


@pytest.fixture
def mocked_torch():
    """Gives a torch whose `calls` has each CUDA call's name, with the device that its thread had set."""
    current = threading.local()

    @contextlib.contextmanager
    def device(chosen):
        before = getattr(current, "device", None)
        current.device = chosen
        yield
        current.device = before

    def noting(name):
        def call(*args, **kwargs):
            mocked.calls.append((name, getattr(current, "device", None)))
            return mock.DEFAULT

        return call

    mocked = mock.MagicMock(calls=[])
    mocked.cuda.device = device
    event = mocked.cuda.Event.return_value
    calls = {"pin": mocked.empty, "stream": mocked.cuda.stream, "record": event.record, "wait": event.synchronize}
    for name, function in calls.items():
        function.side_effect = noting(name)
    with mock.patch("splitfire.kernels.streams.torch", mocked):
        yield mocked


def test_a_side_thread_sets_the_device_before_each_call(mocked_torch):
    """A new thread starts on GPU 0, where a call would make a context in another worker's memory."""
    streams = CudaStreams(torch.device("cuda", 3))
    fence = streams.record_event()

    def copy():
        fence.synchronize()
        streams.host_buffer((4,), torch.uint8)
        with streams.copy_stream():
            pass

    thread = threading.Thread(target=copy)
    thread.start()
    thread.join()
    names = ["record", "wait", "pin", "stream", "record", "wait"]
    assert mocked_torch.calls == [(name, streams.device) for name in names]


def test_only_an_event_that_asks_to_spin_does(mocked_torch):
    streams = CudaStreams(torch.device("cuda", 3))
    streams.record_event()
    with streams.copy_stream():
        pass
    streams.record_event(sleeps=False)
    assert [call.kwargs["blocking"] for call in mocked_torch.cuda.Event.call_args_list] == [True, True, False]


def test_free_memory_is_read_once_the_device_has_finished():
    device = torch.device("cuda", 3)
    with mock.patch("splitfire.kernels.memory.torch") as mocked:
        DeviceMemory(device).free()
    assert mocked.cuda.method_calls == [mock.call.synchronize(device), mock.call.mem_get_info(device)]
