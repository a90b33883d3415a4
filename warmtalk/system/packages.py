"""Which version of a package is installed, and keeping a user's own `app` or `bootstrap` from hiding ours."""

import sys
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def installed_version(name: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=name)), None)


def pin_sibling_packages() -> None:
    """Bind these names to the folders beside `warmtalk`, whatever else `sys.path` has. Call it before importing them.

    Only the command and its child processes call this. In a user's own program, the names stay theirs.
    """
    for name in ("app", "bootstrap"):
        spec = ModuleSpec(name, loader=None, is_package=True)
        spec.submodule_search_locations = [str(_ROOT / name)]
        sys.modules[name] = module_from_spec(spec)
