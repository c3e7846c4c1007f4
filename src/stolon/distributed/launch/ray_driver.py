"""The program that joins a Ray cluster for one model, and places, watches and kills its workers.

It reads requests from standard input, and writes news to standard output, as lines of JSON.
"""

import json
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stolon.core.errors import WorkerError
from stolon.distributed.launch.ray_actor import StageActor, node_address, version

_REACH_SECONDS = 5
_RESERVE_SECONDS = 15
_WATCH_SECONDS = 0.25
_KILL_SECONDS = 2

Message = dict[str, Any]
Bundle = dict[str, float]


def _join(cluster: str, runtime_env: Message | None) -> str:
    """Return this machine's address in the cluster."""
    if cluster != "auto":
        address = urlsplit(f"//{cluster}")
        try:  # Ray would try for minutes
            socket.create_connection((address.hostname, address.port or 0), _REACH_SECONDS).close()
        except OSError as error:
            raise WorkerError(f"nothing answers there ({error}): is `ray start --head` running?") from error
    ray.init(cluster, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
    return node_address()


def _describe(resources: Bundle) -> str:
    return " and ".join(f"{resources.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))


def _reserve(bundles: list[Bundle]) -> list[PlacementGroupSchedulingStrategy]:
    """All the stages' resources or none, on as many nodes as can be."""
    needed = {kind: sum(bundle.get(kind, 0) for bundle in bundles) for kind in ("CPU", "GPU")}
    demand, total = f"{len(bundles)} stages need {_describe(needed)}", ray.cluster_resources()
    if any(total.get(kind, 0) < count for kind, count in needed.items()):
        raise WorkerError(f"{demand}, but it has {_describe(total)}")
    group = placement_group(bundles, strategy="SPREAD")
    if not group.wait(_RESERVE_SECONDS):
        raise WorkerError(
            f"{demand}, each stage's on one node, and did not get them in {_RESERVE_SECONDS} s: "
            f"{_describe(ray.available_resources())} are free"
        )
    return [PlacementGroupSchedulingStrategy(group, index) for index in range(len(bundles))]


def _survey() -> tuple[str, str]:
    """A node's address and its Stolon. As part of `__main__`, this travels by value and needs none there."""
    try:
        from stolon.distributed.launch.ray_actor import version

        found = f"Stolon {version()}"
    except ImportError as error:
        found = f"no Stolon that can run a stage ({error})"
    return ray.util.get_node_ip_address(), found  # type: ignore[no-untyped-call]


def _check_nodes(places: list[PlacementGroupSchedulingStrategy]) -> list[str]:
    """Return the address of each stage's node."""
    survey = ray.remote(_survey)
    surveys = ray.get([survey.options(num_cpus=0, scheduling_strategy=place).remote() for place in places])
    for stage, (node, found) in enumerate(surveys):
        if found != f"Stolon {version()}":
            remedy = f"install Stolon {version()} there, from the same wheel or commit, with the extra ray"
            raise WorkerError(f"the node {node} of stage {stage} has {found}: {remedy}")
    return [node for node, _ in surveys]


@dataclass
class _Stage:
    actor: Any
    cores: tuple[int, int]  # which of how many shares
    number: int = -1  # of its latest process
    call: Any = None  # whose answer will say how that is doing

    def start(self, number: int, bootstrap: str) -> None:
        self.number = number
        self.call = self.actor.start.remote(number, bootstrap, *self.cores)

    def ending(self) -> str | None:
        """Never waits, since the node may be cut off. An ending is told once."""
        if self.call is None:
            return None
        try:
            ending: str | None = ray.get(self.call, timeout=0)
        except GetTimeoutError:
            return None
        except RayError as error:
            ending = f"was lost with its Ray actor ({' '.join(str(error).split())})"
        self.call = None if ending else self.actor.ending.remote()
        return ending


def _place(bundles: list[Bundle], divide_cores: bool) -> list[_Stage]:
    places = _reserve(bundles)
    nodes = _check_nodes(places)
    actor_class: Any = ray.remote(StageActor)
    stages = []
    for index, (bundle, place, node) in enumerate(zip(bundles, places, nodes, strict=True)):
        actor = actor_class.options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=place,
            max_restarts=-1,
            max_task_retries=-1,  # a call waits for a restart or a link, as long as the owner cares to
        ).remote(index)
        cores = (nodes[:index].count(node), nodes.count(node)) if divide_cores else (0, 1)
        stages.append(_Stage(actor, cores))
    return stages


def _serve(
    stages: list[_Stage], requests: queue.SimpleQueue[Message | None], tell: Callable[..., None]
) -> None:
    while True:
        try:
            request = requests.get(timeout=_WATCH_SECONDS)
        except queue.Empty:
            for stage in stages:
                if ending := stage.ending():
                    tell(ended=stage.number, how=ending)
            continue
        if request is None:
            kills = [stage.actor.kill.remote(stage.number) for stage in stages]
            ray.wait(kills, num_returns=len(kills), timeout=_KILL_SECONDS)
            return
        stage = stages[request["stage"]]
        if "bootstrap" in request:
            stage.start(request["number"], request["bootstrap"])
        else:
            stage.actor.kill.remote(request["number"])


def main() -> None:
    news = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints
    requests: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

    def tell(**message: object) -> None:
        print(json.dumps(message), file=news, flush=True)

    def listen() -> None:
        for line in os.fdopen(os.dup(0)):
            requests.put(json.loads(line))
        requests.put(None)
        time.sleep(2 * _KILL_SECONDS)
        os._exit(1)  # the owner has gone, and Ray is stuck

    threading.Thread(target=listen, daemon=True).start()
    if (job := requests.get()) is None:
        return
    try:
        tell(host=_join(job["cluster"], job["runtime_env"]))
        stages = _place(job["bundles"], job["divide_cores"])
    except Exception as error:  # Ray's are of many classes
        tell(failure=str(error))
        return
    tell(placed=True)
    _serve(stages, requests, tell)


if __name__ == "__main__":
    try:
        main()
    finally:
        ray.shutdown()  # which ends the job, and with it the actors and their reservation
