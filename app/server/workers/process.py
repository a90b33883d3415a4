"""The worker process. It hears a profile, and then orders; it answers each with reports, and then with how it ended."""

import gc
import logging
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import torch

from app.server.workers.messages import Emit, Notice, SpentWorkerError, WorkerProgress, WorkRequest
from app.server.workers.render import render
from app.server.workers.warmup import warm
from warmtalk import load
from warmtalk.errors import GenerationError, UnavailableError, WarmtalkError
from warmtalk.pipeline.core import Pipeline

IDLE_SECONDS = 0.5  # between looks at the ranks


class _Forward(logging.Handler):
    def __init__(self, emit: Emit) -> None:
        super().__init__(logging.WARNING)
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        self._emit(Notice(record.getMessage()))


def serve(connection: Connection) -> None:
    outbox: queue.SimpleQueue[object] = queue.SimpleQueue()  # so that the GPU never waits for the queue's side
    send = outbox.put

    def post() -> None:
        while True:
            connection.send(outbox.get())

    threading.Thread(target=post, name="warmtalk-outbox", daemon=True).start()
    for package in ("warmtalk", "bootstrap"):
        logging.getLogger(package).addHandler(_Forward(send))

    profile = connection.recv()
    try:
        pipeline = load(profile, on_block=lambda done, total: send(WorkerProgress(done / total, "Loading the models")))
        ready = warm(pipeline, send)
        gc.freeze()  # a full collection would otherwise walk all of torch, between two of a job's launches
        send(ready)
    except WarmtalkError as error:
        send(error)
    except torch.OutOfMemoryError:
        budget = f" (gpu_memory_gb is {profile.gpu_memory_gb:g})" if profile.gpu_memory_gb else ""
        send(UnavailableError(f"The GPU ran out of memory at start-up{budget}: free some, or warm smaller sizes."))
    else:
        _take_orders(pipeline, connection, send)
    threading.Event().wait()  # the server ends this process once it has heard why


def _take_orders(pipeline: Pipeline, connection: Connection, send: Callable[[object], None]) -> None:
    while True:
        while not connection.poll(IDLE_SECONDS):
            if not pipeline.is_loaded():
                sys.exit("A rank has died.")
        if isinstance(order := connection.recv(), WorkRequest):  # anything else is a "stop" that came too late
            failure = _outcome(partial(render, pipeline, order, send, stopped=connection.poll))
            send(SpentWorkerError(str(failure)) if failure and not pipeline.is_loaded() else failure)


def _outcome(job: Callable[[], None]) -> WarmtalkError | None:
    try:
        job()
    except WarmtalkError as error:
        return GenerationError(str(error))
    except torch.OutOfMemoryError:
        return GenerationError("The GPU ran out of memory: choose a smaller size or a shorter window.")
    except Exception as error:
        traceback.print_exc()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # after a CUDA error this raises too, and only a new process can use the GPU
        return GenerationError(f"The job failed with {type(error).__name__}: {error}")
    return None


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
