"""Our Serve application, seen from the queue's side. Serve starts, checks and replaces replicas, and routes to them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

import ray
from ray import serve
from ray.exceptions import (
    ActorAlreadyExistsError,
    ObjectStoreFullError,
    OutOfDiskError,
    RayActorError,
    RayError,
    RayTaskError,
)
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentResponseGenerator
from ray.util.queue import Queue

from app.server.workers.cluster.connection import within
from app.server.workers.cluster.placement import placement
from app.server.workers.cluster.remote_request import pack
from app.server.workers.cluster.replica import Letter, Replica
from app.server.workers.local import STOP_SECONDS
from app.server.workers.messages import Emit, Ready, WorkerDiedError, WorkRequest
from warmtalk.config.profile import Profile
from warmtalk.errors import GenerationError, UnavailableError

NAME = "warmtalk"  # always the same, so that a server finds and replaces what a killed one has left
SILENT_SECONDS = 25  # after which the cluster is given up for dead
REMOVAL_SECONDS = 10


class Census(NamedTuple):
    warm: int
    letters: list[Letter]  # since the last census
    given_up: str | None  # Serve's last words, if no replica has started and it has stopped trying


class Fleet:
    def __init__(self, profile: Profile, replicas: int | None) -> None:
        """On a cluster that has been joined. Nothing is loaded until `deployed`."""
        self._profile = _with_absolute_paths(profile)
        self._deployment = serve.deployment(
            Replica,
            **placement(profile, replicas),
            max_ongoing_requests=1,
            request_router_config={"max_backoff_s": 0.1},  # for which a free replica may lie idle
            max_constructor_retry_count=3,
            health_check_period_s=1,
            graceful_shutdown_timeout_s=3,  # a job need not be waited for, as it can resume
            graceful_shutdown_wait_loop_s=0.2,
        )
        self._mailbox = _open_mailbox()
        self._two_speakers: set[bool] = set()

    @property
    def may_have_two_speakers(self) -> bool:
        """Only the replicas' disks can say, so until one is warm the answer is yes."""
        return self._two_speakers != {False}

    @contextmanager
    def deployed(self) -> Iterator[None]:
        try:
            serve.start(proxy_location="Disabled")
            serve.delete(NAME)
            application = self._deployment.bind(self._profile, self._mailbox)
            target = serve.RunTarget(application, NAME, route_prefix=None)
            # Unlike `serve.run`, this need not wait for every replica: the first that is warm can take a job.
            (handle,) = serve.run_many([target], wait_for_applications_running=False)
            self._handle = handle.options(stream=True)
            yield
        except (RayError, RayServeException, TimeoutError) as error:
            raise UnavailableError(f"The Ray cluster has failed: {_last_line(error)}") from error
        finally:
            with suppress(RayError, RayServeException, TimeoutError):  # the cluster may be why we are leaving
                within(REMOVAL_SECONDS, lambda: serve.delete(NAME))

    def census(self) -> Census:
        deadline = time.monotonic() + SILENT_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            with suppress(RayActorError, TimeoutError):  # Ray restarts Serve's controller, and the replicas work on
                return within(left, self._count)
            time.sleep(1)
        raise UnavailableError(f"The Ray cluster has not answered for {SILENT_SECONDS} s.")

    def _count(self) -> Census:
        if not (application := serve.status().applications.get(NAME)):
            raise UnavailableError(f"The Serve application {NAME} was removed from the Ray cluster.")
        letters: list[Letter] = self._mailbox.get_nowait_batch(self._mailbox.size())
        self._two_speakers |= {letter.two_speakers for letter in letters if isinstance(letter.news, Ready)}
        if not (deployment := application.deployments.get(Replica.__name__)):  # it is being removed
            return Census(0, letters, None)
        states: Counter[Any] = Counter(deployment.replica_states)
        given_up = deployment.status == "DEPLOY_FAILED" and not (states["RUNNING"] or states["STARTING"])
        return Census(states["RUNNING"], letters, _last_line(deployment.message) if given_up else None)

    def make(self, order: WorkRequest, emit: Emit, stopped: Callable[[], bool]) -> None:
        """As `Worker.make`, on whichever replica is free first. Nothing is emitted until one has taken the order."""
        try:
            response = cast(DeploymentResponseGenerator, self._handle.remote(pack(order)))
            asyncio.run(_relay(response, emit, stopped))
        except (RayTaskError, ObjectStoreFullError, OutOfDiskError) as error:
            raise GenerationError(f"The job failed in Ray: {_last_line(error)}") from error
        except (RayError, RayServeException) as error:
            raise WorkerDiedError("its replica was lost") from error


async def _relay(response: DeploymentResponseGenerator, emit: Emit, stopped: Callable[[], bool]) -> None:
    async def listen() -> None:
        async for message in response:
            if isinstance(message, Exception):
                raise message
            emit(message)

    listening = asyncio.create_task(listen())
    try:
        while not (listening.done() or stopped()):
            await asyncio.wait([listening], timeout=STOP_SECONDS)
        if listening.done():
            listening.result()
    finally:
        response.cancel()
        listening.cancel()
        await asyncio.gather(listening, return_exceptions=True)


def _open_mailbox() -> Queue:
    """It ends with this process and its name is unique, so it also keeps a second server off the cluster."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    try:
        return Queue(actor_options={"name": "mailbox", "num_cpus": 0, "label_selector": here})
    except ActorAlreadyExistsError:
        raise UnavailableError("Another server is using this Ray cluster: stop it, or use that one.") from None


def _with_absolute_paths(profile: Profile) -> Profile:
    """A replica works in another folder than ours."""
    loras = tuple(f"{path.absolute()}:{strength:f}" for path, strength in profile.extra_loras)
    weights = profile.weights and profile.weights.absolute()
    return replace(profile, workspace=profile.workspace.absolute(), weights=weights, loras=loras)


def _last_line(error: object) -> str:
    """Ray's messages hold whole tracebacks."""
    return str(error).strip().rpartition("\n")[2].strip()
