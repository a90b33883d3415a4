"""The worker process. It receives a profile and then requests, and answers each with reports and a final message."""

import gc
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch

from app.server.workers.messages import (
    CancelRequest,
    Heartbeat,
    ModelReport,
    RenderTask,
    RequestEnded,
    SessionRequest,
    WorkerProgress,
)
from app.server.workers.model import ModelIdentity
from app.server.workers.render import render
from app.server.workers.session import HostedSession
from app.server.workers.warmup import warm_up
from warmtalk import load
from warmtalk.errors import GenerationError, UnavailableError, WarmtalkError
from warmtalk.media.speech_queue import TooMuchSpeechError
from warmtalk.pipeline.core import Pipeline
from warmtalk.system.process import ChildError, Parent

HEARTBEAT_SECONDS = 0.25
IDLE_POLL_SECONDS = 0.5  # between checks of the ranks


def main(parent: Parent) -> NoReturn:
    profile, live_preset = parent.receive()
    threading.Thread(target=_send_heartbeats, args=[parent], name="warmtalk-heartbeat", daemon=True).start()
    try:
        pipeline = load(
            profile, on_block=lambda done, total: parent.send(WorkerProgress(done / total, "Loading the models"))
        )
        identity = ModelIdentity(pipeline, parent.send)
        ready = warm_up(pipeline, parent.send, live_preset)
    except torch.OutOfMemoryError as error:
        budget = f" (gpu_memory_gb is {profile.gpu_memory_gb:g})" if profile.gpu_memory_gb else ""
        raise UnavailableError(
            f"The GPU ran out of memory at start-up{budget}: free some, or warm smaller sizes."
        ) from error
    gc.freeze()  # a full collection would otherwise walk all of torch, between two of a job's kernel launches
    parent.send(ready)
    while True:
        while not parent.poll(IDLE_POLL_SECONDS):
            if not pipeline.is_loaded():
                raise ChildError("a rank died")
        match request := parent.receive():  # anything else was meant for a request that has ended
            case RenderTask():
                _answer(partial(_run_job, pipeline, identity, request, parent), pipeline, parent)
            case SessionRequest():
                _host_session(pipeline, request, parent)


def _run_job(pipeline: Pipeline, identity: ModelIdentity, task: RenderTask, parent: Parent) -> None:
    model = identity.for_task(task)
    changes = [part for part, before in (task.model or {}).items() if model.get(part, before) != before]
    parent.send(ModelReport(model, changes))
    render(pipeline, replace(task, window_state=None) if changes else task, parent.send, stopped=parent.poll)


def _host_session(pipeline: Pipeline, request: SessionRequest, parent: Parent) -> None:
    session: HostedSession

    def take_commands() -> None:
        while not isinstance(command := parent.receive(), CancelRequest):
            session.apply(command)
        session.cancel()

    def run() -> None:
        nonlocal session
        session = HostedSession(pipeline, request)
        reader.start()
        session.run(parent.send)

    reader = threading.Thread(target=take_commands, name="warmtalk-commands", daemon=True)
    _answer(run, pipeline, parent)
    if reader.is_alive():
        reader.join()


def _answer(work: Callable[[], None], pipeline: Pipeline, parent: Parent) -> None:
    failure: WarmtalkError | None = None
    try:
        work()
    except WarmtalkError as error:
        failure = error if isinstance(error, TooMuchSpeechError) else GenerationError(str(error))
    except torch.OutOfMemoryError:
        failure = GenerationError("The GPU ran out of memory: choose a smaller size or a shorter window.")
    except Exception as error:
        traceback.print_exc()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # after a CUDA error this raises too, and only a new process can use the GPU
        failure = GenerationError(f"The job failed with {type(error).__name__}: {error}")
    parent.send(RequestEnded(failure, models_lost=not pipeline.is_loaded()))


def _send_heartbeats(parent: Parent) -> NoReturn:
    while True:
        parent.send(Heartbeat())
        time.sleep(HEARTBEAT_SECONDS)
