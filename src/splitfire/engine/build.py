"""Builds an engine around a runner, by giving it a scheduler, grammars and drafters."""

from pathlib import Path

from splitfire.engine.grammar import Grammars
from splitfire.engine.loop import Engine
from splitfire.engine.runner.runner import Runner
from splitfire.engine.setup.loading import load_model
from splitfire.engine.setup.machine import free_bytes, machine_id
from splitfire.engine.setup.memory_plan import plan_memory
from splitfire.engine.setup.tuning import default_tuning
from splitfire.kv.pages import WorkerPages
from splitfire.models.decoder import Decoder
from splitfire.protocol.messages import Start
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.scheduler import Scheduler
from splitfire.speculate.cost import CPU_PRIOR, GPU_PRIOR, StepCost
from splitfire.speculate.eagle import EagleSource
from splitfire.speculate.forced import ForcedSource
from splitfire.speculate.speculator import Speculator
from splitfire.speculate.suffix import SuffixSource


def build_engine(model: Decoder, start: Start) -> Engine:
    """Load a model that is not sharded, and build its engine. The engine has no graphs until `warm_up` has run."""
    tuning = default_tuning(model, start.options)
    capacity = plan_memory([model], tuning, start.options, [free_bytes(model.kernels.device)]).capacity
    load_model(model, start, quiet=False)
    runner = Runner(model, capacity, start.vocab_size)
    return engine_around(runner, WorkerPages(runner.memory, machine_id()), start, capacity, tuning.depth)


def engine_around(runner: Runner, pages: WorkerPages, start: Start, capacity: Capacity, depth: int) -> Engine:
    grammars = Grammars(Path(start.folder), start.eos_ids, start.vocab_size)
    drafter = None
    if capacity.drafts:
        cost = StepCost(GPU_PRIOR if pages.on_gpu else CPU_PRIOR)
        drafting = runner.draft_runner
        head = EagleSource(drafting.name, drafting.block_size) if drafting else None
        drafter = Speculator([ForcedSource(grammars.matchers), SuffixSource()], head, grammars.matchers, cost)
    scheduler = Scheduler(capacity, namespace=b"", drafter=drafter)  # a worker sets the namespace once it is known
    scheduler.vocab_size = start.vocab_size
    return Engine(scheduler, runner, pages, grammars, depth)
