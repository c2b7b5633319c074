"""Serves from two Ray nodes of one CPU each, and then takes one away. Run it where there is only loopback."""

import os
import sys
from pathlib import Path

from support.fleets import Joined, prompt_of
from support.hosts import is_isolated
from support.servers import ENV, is_running, serve, wait_for


def main(model, home, *flags):
    assert is_isolated()
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses where it is
    offline = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    os.environ.update(offline)
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=small)
    other = cluster.add_node(**small)
    env = os.environ | ENV | offline
    with (
        serve(model, verb="gateway") as gateway,
        Joined(model, gateway.url, *flags, "--pp", "2", "--ray", cluster.address, env=env) as worker,
        Joined(model, gateway.url, *flags, "--pp", "2", "--tp", "2", "--ray", cluster.address, env=env) as too_large,
    ):
        worker.wait_until_healthy(gateway)
        assert too_large.process.wait() == 1 and "needs 4 CPUs, but the Ray cluster has 2" in too_large.log
        leader, rank = worker.status(gateway)["rank_pids"]
        environment = Path(f"/proc/{rank}/environ").read_text()
        assert (
            leader == worker.pid and f"RAY_RAYLET_PID={other.all_processes['raylet'][0].process.pid}\0" in environment
        )
        print("tokens:", gateway.stream(prompt_of(100), 40))

        cluster.remove_node(other, allow_graceful=False)
        assert worker.process.wait(15) == 1 and "error: " in worker.log
        wait_for(lambda: not is_running(rank) and gateway.call("/health")[0] == 503, 10)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # Ray's processes end with the namespace
