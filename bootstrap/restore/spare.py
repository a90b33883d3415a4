"""A worker process that is started before it is needed, since importing torch and transformers takes many seconds."""

import os
from importlib import import_module
from pkgutil import resolve_name

from warmtalk.config.profile import Profile
from warmtalk.system.process import Child, Parent
from warmtalk.system.threads import thread_variables
from warmtalk.weights.derived.artifacts import kernel_cache_variables


class SpareWorker:
    """At most one idle process, which leaves the GPU alone until it is given work."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._child: Child | None = None

    def start(self) -> None:
        self._child = self._child or Child(f"{__name__}:_await_work", env=worker_environment(self._profile))

    def take(self) -> Child | None:
        """Send it a target, "module:function", with the arguments that follow the function's `Parent`."""
        if self._child and not self._child.alive():
            self.close()
        child, self._child = self._child, None
        return child

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


def worker_environment(profile: Profile) -> dict[str, str]:
    return kernel_cache_variables(profile) | dict(os.environ) | thread_variables(profile.tiny)


def _await_work(parent: Parent) -> None:
    for module in "warmtalk.runtime.load", "pyloudnorm":  # which the first recording would import, with SciPy
        import_module(module)
    target, *arguments = parent.receive()
    resolve_name(target)(parent, *arguments)
