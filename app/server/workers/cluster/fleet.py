"""Our Serve application, seen from the queue. Serve starts, checks and replaces replicas, and routes to them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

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

from app.server.config import ServerConfig
from app.server.workers.cluster.connection import call_with_timeout
from app.server.workers.cluster.placement import on_this_node, placement
from app.server.workers.cluster.remote import RemoteJob, RemoteSession, forwarded
from app.server.workers.cluster.replica import Replica, StartupReport
from app.server.workers.local import CANCEL_POLL_SECONDS
from app.server.workers.messages import Commands, Emit, RenderTask, SessionRequest, WorkerDiedError, WorkerReady
from warmtalk.config.profile import Profile
from warmtalk.errors import GenerationError, UnavailableError

NAME = "warmtalk"  # always the same, so that a server finds and replaces what a killed one has left
CLUSTER_TIMEOUT_SECONDS = 25
REMOVAL_SECONDS = 10


class FleetStatus(NamedTuple):
    warm: int
    reports: list[StartupReport]  # since the last poll
    deploy_error: str | None  # Serve's, if no replica has started and it has stopped trying


class Fleet:
    def __init__(self, profile: Profile, serving: ServerConfig) -> None:
        """On a cluster that has been joined. Nothing is loaded until `deployed`."""
        self._profile, self._serving = _with_absolute_paths(profile), serving
        self._deployment = serve.deployment(
            Replica,
            **placement(profile, serving.replicas),
            max_ongoing_requests=1,
            request_router_config={"max_backoff_s": 0.1},  # for which a free replica may stay idle
            max_constructor_retry_count=3,
            health_check_period_s=1,
            health_check_timeout_s=serving.unresponsive_seconds / 3,  # Serve replaces a replica that fails three
            graceful_shutdown_timeout_s=3,  # a job need not be waited for, as it can resume
            graceful_shutdown_wait_loop_s=0.2,
        )
        self._report_queue = _open_report_queue()
        self._two_speakers: set[bool] = set()

    @property
    def may_have_two_speakers(self) -> bool:
        """Only the replicas know what is on their disks, so until one is warm the answer is yes."""
        return self._two_speakers != {False}

    @contextmanager
    def deployed(self) -> Iterator[None]:
        try:
            serve.start(proxy_location="Disabled")
            serve.delete(NAME)
            application = self._deployment.bind(self._profile, self._serving, self._report_queue)
            target = serve.RunTarget(application, NAME, route_prefix=None)
            # Unlike `serve.run`, this need not wait for every replica: the first that is warm can take a job.
            (handle,) = serve.run_many([target], wait_for_applications_running=False)
            self._handle = handle.options(stream=True)
            yield
        except (RayError, RayServeException, TimeoutError) as error:
            raise UnavailableError(f"The Ray cluster has failed: {_last_line(error)}") from error
        finally:
            with suppress(RayError, RayServeException, TimeoutError):  # the cluster may be why we are leaving
                call_with_timeout(REMOVAL_SECONDS, lambda: serve.delete(NAME))

    def poll(self) -> FleetStatus:
        deadline = time.monotonic() + CLUSTER_TIMEOUT_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            with suppress(RayActorError, TimeoutError):  # Ray restarts Serve's controller, and the replicas work on
                return call_with_timeout(left, self._query)
            time.sleep(1)
        raise UnavailableError(f"The Ray cluster has not answered for {CLUSTER_TIMEOUT_SECONDS} s.")

    def _query(self) -> FleetStatus:
        if not (application := serve.status().applications.get(NAME)):
            raise UnavailableError(f"The Serve application {NAME} was removed from the Ray cluster.")
        reports: list[StartupReport] = self._report_queue.get_nowait_batch(self._report_queue.size())
        self._two_speakers |= {report.two_speakers for report in reports if isinstance(report.message, WorkerReady)}
        if not (deployment := application.deployments.get(Replica.__name__)):  # it is being removed
            return FleetStatus(0, reports, None)
        states: Counter[Any] = Counter(deployment.replica_states)
        failed = deployment.status == "DEPLOY_FAILED" and not (states["RUNNING"] or states["STARTING"])
        return FleetStatus(states["RUNNING"], reports, _last_line(deployment.message) if failed else None)

    def render(self, request: RenderTask, emit: Emit, stopped: Callable[[], bool]) -> None:
        """Render on whichever replica is free first. Nothing is emitted until one has accepted the request."""
        with _as_worker_errors():
            self._call(RemoteJob(request), emit, stopped)

    def run_session(self, request: SessionRequest, emit: Emit, stopped: Callable[[], bool], commands: Commands) -> None:
        with _as_worker_errors(), forwarded(request, commands) as session:
            self._call(session, emit, stopped)

    def _call(self, remote: RemoteJob | RemoteSession, emit: Emit, stopped: Callable[[], bool]) -> None:
        response = cast(DeploymentResponseGenerator, self._handle.remote(remote))
        asyncio.run(_relay(response, emit, stopped))


@contextmanager
def _as_worker_errors() -> Iterator[None]:
    try:
        yield
    except (RayTaskError, ObjectStoreFullError, OutOfDiskError) as error:
        raise GenerationError(f"The job failed in Ray: {_last_line(error)}") from error
    except (RayError, RayServeException) as error:
        raise WorkerDiedError("its replica was lost") from error


async def _relay(response: DeploymentResponseGenerator, emit: Emit, stopped: Callable[[], bool]) -> None:
    async def forward() -> None:
        async for message in response:
            if isinstance(message, Exception):
                raise message
            emit(message)

    forwarding = asyncio.create_task(forward())
    try:
        while not (forwarding.done() or stopped()):
            await asyncio.wait([forwarding], timeout=CANCEL_POLL_SECONDS)
        if forwarding.done():
            forwarding.result()
    finally:
        response.cancel()
        forwarding.cancel()
        await asyncio.gather(forwarding, return_exceptions=True)


def _open_report_queue() -> Queue:
    """It ends with this process and its name is unique, so it also keeps a second server off the cluster."""
    try:
        return Queue(actor_options=on_this_node() | {"name": "mailbox"})
    except ActorAlreadyExistsError:
        raise UnavailableError("Another server is using this Ray cluster: stop it, or use that one.") from None


def _with_absolute_paths(profile: Profile) -> Profile:
    """A replica works in another folder than ours."""
    loras = tuple(f"{path.absolute()}:{strength:f}" for path, strength in profile.extra_loras)
    weights = profile.weights and profile.weights.absolute()
    files = replace(profile.files, **profile.files.named)
    return replace(profile, workspace=profile.workspace.absolute(), weights=weights, files=files, loras=loras)


def _last_line(error: object) -> str:
    """Ray's messages hold whole tracebacks."""
    return str(error).strip().rpartition("\n")[2].strip()
