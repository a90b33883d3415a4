"""What a replica reserves, and how many there are. Where each one goes is up to Ray."""

import logging
import math
import time
from typing import Any

import ray
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError

log = logging.getLogger(__name__)

MAX_REPLICAS = 1024
RECOUNT_SECONDS = 2  # between counts of the cluster's nodes


def placement(profile: Profile, replicas: int | None) -> dict[str, Any]:
    """Options for `serve.deployment`. Raises if the cluster cannot hold even one replica."""
    gpus = profile.gpus
    if not ray.cluster_resources().get("GPU"):
        if not (profile.tiny and replicas):
            raise UnavailableError(
                "The Ray cluster has no GPU: add a node that has, or try it with --tiny --replicas 2."
            )
        log.warning("The Ray cluster has no GPU, so the replicas run on its CPUs.")
        gpus = 0
    if not (room := _capacity(gpus)):
        wanted = {0: "a CPU", 1: "a CPU and 1 GPU"}.get(gpus, f"a CPU and {gpus} GPUs")
        raise UnavailableError(f"No node of the Ray cluster offers {wanted}, as a replica needs: see `ray status`.")
    reserved = {"ray_actor_options": {"num_cpus": 1, "num_gpus": gpus}}
    if replicas is None:
        policy = AutoscalingPolicy(policy_function=FillClusterPolicy, policy_kwargs={"gpus": gpus})
        scaling = AutoscalingConfig(max_replicas=MAX_REPLICAS, upscale_delay_s=0, policy=policy)
        return reserved | {"autoscaling_config": scaling}
    if replicas > room:
        log.warning(f"The Ray cluster has room for {room} of the {replicas} replicas; the rest wait for more nodes.")
    return reserved | {"num_replicas": replicas}


def on_this_node() -> dict[str, Any]:
    """Options for an actor that only passes messages, and must not be lost with another node."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


class FillClusterPolicy:
    """Serve's autoscaling policy. It follows the nodes and not the load: a replica must be warm before it is needed."""

    def __init__(self, gpus: int) -> None:
        self._gpus, self._replicas, self._counted_at = gpus, 0, -math.inf

    def __call__(self, _: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        if time.monotonic() - self._counted_at > RECOUNT_SECONDS:  # Serve asks ten times a second
            self._replicas, self._counted_at = _capacity(self._gpus), time.monotonic()
        return self._replicas, {}


def _capacity(gpus: int) -> int:
    """How many replicas the nodes can hold, each with a CPU and that many GPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(node.get("CPU", 0), node.get("GPU", 0) / gpus if gpus else math.inf)) for node in nodes)
