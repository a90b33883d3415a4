"""The one place that imports TensorRT, or else TensorRT-RTX, and that knows how the two differ."""

import logging
from collections import deque
from functools import cache
from importlib import import_module
from typing import Any

from warmtalk.errors import UnavailableError
from warmtalk.weights.derived.engine_build import RTX, installed_tensorrt

log = logging.getLogger(__name__)

_errors: deque[str] = deque(maxlen=100)
_runtime_cache: list[Any] = []  # TensorRT-RTX's cache of kernels, then what it came from


@cache
def module() -> Any:
    if installed_tensorrt() is None:
        raise UnavailableError("TensorRT is not installed; `python3 -m bootstrap restore` installs it.")
    try:
        if not _is_rtx():
            return import_module("tensorrt")
        import_module("tensorrt_rtx_libs")
        return import_module("tensorrt_rtx_bindings")
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{installed_tensorrt()} cannot be imported: {error}.") from error


@cache
def logger() -> Any:
    """TensorRT returns None or False when it fails, and gives the reason only to its logger."""
    base: Any = module().ILogger

    class Logger(base):
        def log(self, severity: Any, message: str) -> None:
            if severity in (base.Severity.INTERNAL_ERROR, base.Severity.ERROR):
                _errors.append(" ".join(message.split()))
            elif severity == base.Severity.WARNING:
                log.info("%s", message)

    return Logger()


def checked(result: Any, doing: str) -> Any:
    """What a call to TensorRT returned, unless that means failure."""
    reason = _errors[0].rstrip(".") if _errors else "it gave no reason"
    _errors.clear()
    if result is None or result is False:
        raise UnavailableError(f"{installed_tensorrt()} could not {doing}: {reason}.")
    return result


def set_target(config: Any, has_gpu: bool) -> None:
    """Build for the GPU at hand. TensorRT always does; TensorRT-RTX must be told, and can also build with none."""
    if _is_rtx():
        targets = module().ComputeCapability
        config.num_compute_capabilities = 1
        checked(config.set_compute_capability(targets.CURRENT if has_gpu else targets.SM89, 0), "build for this GPU")


def new_context(engine: Any) -> tuple[Any, Any]:
    """An execution context with no scratch memory of its own, and what must be kept for as long as it is."""
    borrowed = module().ExecutionContextAllocationStrategy.USER_MANAGED
    if not _is_rtx():
        return engine.create_execution_context(borrowed), None
    # TensorRT-RTX compiles its kernels here, and every block has the same ones.
    config = engine.create_runtime_config()
    config.set_execution_context_allocation_strategy(borrowed)
    if not _runtime_cache:
        _runtime_cache.extend([config.create_runtime_cache(), config, engine])
    if (kernels := _runtime_cache[0]) is not None:
        config.set_runtime_cache(kernels)
    return engine.create_execution_context(config), config


def _is_rtx() -> bool:
    return (installed_tensorrt() or "").startswith(RTX)
