"""Starts ranks on a Ray cluster. Ray only places and watches them; they talk to each other directly."""

import importlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import msgspec

from splitfire.errors import SplitfireError, first_line
from splitfire.parallel.environment import adopt_variables, variables_to_pass
from splitfire.parallel.local import start_ranks
from splitfire.protocol.layout import Layout
from splitfire.protocol.ranks import RankArgs, RankPlacement, decode_rank_args
from splitfire.sizes import cdiv
from splitfire.sockets import parse_address

log = logging.getLogger(__name__)

_CONNECT_S = 5.0
_PLACING_S = 60.0  # long enough for the reservation of a previous worker to end
_RAY_PORT = 6379


class Cluster:
    """A connection to a Ray cluster that `workers` workers will share.

    This machine must be one of the cluster's nodes, because the leader runs here.
    """

    def __init__(self, address: str, device: str, *, on_gpus: bool, workers: int) -> None:
        ray = _connect(address)
        self._ray = ray
        self._resource = "GPU" if on_gpus else "CPU"
        self._workers = workers
        self._node = ray.get_runtime_context().get_node_id()
        live_nodes = [node for node in ray.nodes() if node["Alive"]]
        sizes = {node["NodeID"]: int(node["Resources"].get(self._resource, 0)) for node in live_nodes}
        if device == "auto" and not on_gpus and ray.cluster_resources().get("GPU"):
            raise SplitfireError("the first rank runs on this machine, which has no GPU: run this on a node with one")
        if not sizes.get(self._node):
            raise SplitfireError(f"the first rank runs on this machine, whose Ray node has no {self._resource}")
        self._sizes = [size for size in sizes.values() if size]  # the GPUs or CPUs of each node that has any
        self.devices = sum(self._sizes)

    def reserve(self, layout: Layout) -> "RayLauncher":
        """Reserve a placement group for one worker, with an actor in each bundle, and return the worker's launcher."""
        ray = self._ray
        resource = self._resource
        ranks = layout.ranks
        if ranks > self.devices:
            raise SplitfireError(f"{layout} needs {ranks} {resource}s, but the Ray cluster has {self.devices}")
        bundle_ranks = self._ranks_per_bundle(layout)
        bundles = ranks // bundle_ranks
        fullest_node_ranks = bundle_ranks * cdiv(bundles * self._workers, len(self._sizes))
        rank_resources = 1 if resource == "GPU" else max(1, min(self._sizes) // fullest_node_ranks)
        bundle_resources = rank_resources * bundle_ranks
        group = ray.util.placement_group(
            [{resource: bundle_resources}] * bundles,
            strategy="PACK",
            # The first bundle has the leader, so it must be on this node.
            bundle_label_selector=[{"ray.io/node-id": self._node}] + [{}] * (bundles - 1),
        )
        if not group.wait(_PLACING_S):
            ray.util.remove_placement_group(group)
            raise SplitfireError(
                f"the Ray cluster has no room for {layout}, which needs {bundle_resources} free {resource}s on this "
                f"machine and {rank_resources * ranks} in all: see `ray status`"
            )
        strategy = importlib.import_module("ray.util.scheduling_strategies").PlacementGroupSchedulingStrategy
        actor_class = ray.remote(**{"num_cpus": 0, f"num_{resource.lower()}s": bundle_resources})(RankActor)
        actors = [
            actor_class.options(scheduling_strategy=strategy(group, bundle)).remote() for bundle in range(bundles)
        ]
        try:
            gpus = ray.get([actor.gpus.remote() for actor in actors])[0]
            _pass_variables(ray, actors)
        except ray.exceptions.OutOfMemoryError as error:
            raise SplitfireError(_out_of_memory(error)) from None
        except ray.exceptions.RayError as error:
            raise SplitfireError(f"a Ray node cannot run splitfire (is it installed there?): {_cause(error)}") from None
        if resource == "CPU":
            places = [RankPlacement("cpu", sharers=fullest_node_ranks, threads=rank_resources)] * ranks
        else:
            # A rank that an actor starts sees only that actor's GPUs. The leader is no actor's child, so it knows its
            # GPU under another index.
            places = [RankPlacement(_local_device_name(gpus[0]))]
            places += [RankPlacement(f"cuda:{rank % bundle_ranks}") for rank in range(1, ranks)]
        return RayLauncher(ray, actors, places)

    def _ranks_per_bundle(self, layout: Layout) -> int:
        """Return the largest number of neighbouring ranks that every node can take.

        A bundle holds whole stages or an equal part of one stage, so a stage stays on one node if it can.
        """
        stage = layout.stage_ranks
        divisors = (count for count in range(1, min(self._sizes) + 1) if layout.ranks % count == 0)
        return max(count for count in divisors if count % stage == 0 or stage % count == 0)


class RayLauncher:
    """A `Launcher` that starts each rank through the actor of the rank's bundle."""

    def __init__(self, ray: Any, actors: list[Any], places: Sequence[RankPlacement]) -> None:
        self._ray = ray
        self._actors = actors
        self.host: str = ray.util.get_node_ip_address()
        self.places = places

    def launch(self, all_rank_args: Sequence[RankArgs], ended: Callable[[str], None]) -> None:
        def watch() -> None:
            try:
                finished_runs = self._ray.wait(runs)[0]
                ended(self._ray.get(finished_runs[0]))
            except self._ray.exceptions.OutOfMemoryError as error:
                ended(_out_of_memory(error))
            except self._ray.exceptions.RayError as error:
                ended(f"Ray has lost a node of this worker: {_cause(error)}")

        bundle_ranks = len(self.places) // len(self._actors)
        runs = []
        for bundle, actor in enumerate(self._actors):
            encoded = [msgspec.msgpack.encode(args) for args in all_rank_args if args.rank // bundle_ranks == bundle]
            runs.append(actor.run.remote(encoded))
        threading.Thread(target=watch, name="ray", daemon=True).start()

    def kill(self) -> None:
        """Do nothing, because Ray ends the actors and their ranks once the leader has exited."""


class RankActor:
    """The actor that holds a bundle's resources for as long as its ranks run."""

    def gpus(self) -> list[str]:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")

    def adopt(self, encoded_variables: bytes) -> list[str]:
        """Set the leader's variables for the ranks to inherit. Return the names of those that do not suit this node."""
        return adopt_variables(msgspec.msgpack.decode(encoded_variables, type=dict[str, str]))

    def run(self, all_rank_args: list[bytes]) -> str:
        """Start the ranks, wait until any rank has ended, and return a description of how it ended."""
        endings: SimpleQueue[str] = SimpleQueue()
        start_ranks(list(map(decode_rank_args, all_rank_args)), endings.put)
        return endings.get()


def _connect(address: str) -> Any:
    """Join the Ray cluster at `address`, and return the `ray` module."""
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise SplitfireError("--ray needs Ray: install splitfire with the extra ray") from None
    try:
        if address != "auto":  # try the address first, because Ray itself would keep trying for minutes
            host, port = parse_address(address, "--ray", _RAY_PORT)
            socket.create_connection((host, port), _CONNECT_S).close()
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise SplitfireError(f"cannot join the Ray cluster at {address}: {cause}") from None
    return ray


def _pass_variables(ray: Any, actors: list[Any]) -> None:
    """Give the actors this process's settings for the hub and for NCCL.

    The settings go as a call's argument. A `runtime_env` would put HF_TOKEN in the cluster's table of actors.
    """
    encoded = msgspec.msgpack.encode(variables_to_pass())
    unsuited = ray.get([actor.adopt.remote(encoded) for actor in actors])
    for name in sorted(set().union(*unsuited)):
        log.warning("%s is not passed on to the Ray nodes that lack the path or the device that it names", name)


def _local_device_name(gpu: str) -> str:
    """Return the torch device name under which this process sees the GPU that Ray calls `gpu`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and gpu.isdigit():
        return f"cuda:{gpu}"
    visible_gpus = (visible or "").split(",")
    if gpu not in visible_gpus:
        raise SplitfireError(f"Ray reserved GPU {gpu}, which this process cannot see: check CUDA_VISIBLE_DEVICES")
    return f"cuda:{visible_gpus.index(gpu)}"


def _cause(error: Exception) -> str:
    """Return the cause of a Ray error, which is the last line of the traceback that the error quotes."""
    return str(error).strip().splitlines()[-1]


def _out_of_memory(error: Exception) -> str:
    """Describe an actor that Ray's memory monitor has killed. That error begins with its cause and ends with advice."""
    return f"a Ray node is out of memory: {first_line(error)}"
