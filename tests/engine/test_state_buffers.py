"""A pipeline stage's messages allocate nothing during a step, so the stage can report running out of memory."""

from types import SimpleNamespace

import torch

from splitfire.checkpoint.config import read_model_config
from splitfire.engine.runner.graph_shapes import GraphShapes
from splitfire.engine.runner.state_buffers import StateBuffers
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.parallel.groups import PipelineLinks
from splitfire.parallel.mesh import Mesh
from splitfire.protocol.layout import Layout
from splitfire.scheduler.capacity import Capacity

from support.binding import assert_same_tokens, plain_answers, workload
from support.checkpoints import write_checkpoint
from support.engines import make_engine, make_kernels, run
from support.ranks import ThreadLauncher, rank_group_of


def test_a_stage_receives_into_one_buffer_and_sends_from_two_in_turn(tmp_path):
    config = read_model_config(write_checkpoint(tmp_path, num_hidden_layers=3))
    kernels = make_kernels("torch", torch.float64)
    middle = Blueprint(config, kernels).build(Mesh(), range(1, 2))
    capacity = Capacity(pages=1, page_size=32, slots=1, step_tokens=8, context=32)
    buffers = StateBuffers(middle, GraphShapes(kernels, capacity))
    pipeline = SimpleNamespace(receive_into=lambda states, *_: states.fill_(2))
    received, sent = [], []
    for tokens in (8, 3, 5):
        states, _, _ = buffers.receive(pipeline, tokens)
        message = buffers.to_send([states[0] * tokens])
        assert message.shape == (1, tokens, config.hidden_size) and message.is_contiguous()
        assert (message == 2 * tokens).all()
        received.append(states)
        sent.append(message)
    assert len({states.data_ptr() for states in received}) == 1
    assert sent[0].data_ptr() == sent[2].data_ptr() != sent[1].data_ptr()


def test_each_rank_of_a_stage_sends_only_its_part_of_a_large_message(tiny, monkeypatch):
    send = PipelineLinks.send
    sizes = []
    monkeypatch.setattr(
        PipelineLinks, "send", lambda links, *tensors: (sizes.append(tensors[0].numel()), send(links, *tensors))
    )
    monkeypatch.setattr("splitfire.engine.runner.state_buffers._SPLIT_BYTES", 4096)
    engine = make_engine(
        tiny,
        make_kernels("torch", torch.float64),
        layout=Layout(tp=2, pp=2),
        rank_group=rank_group_of(4, ThreadLauncher),
        step_tokens=16,
    )
    assert_same_tokens(run(engine, workload(grammar=False)[::4]), plain_answers(tiny), set())
    hidden_size = read_model_config(tiny).hidden_size
    assert hidden_size in sizes and max(sizes) == 16 * hidden_size // 2
