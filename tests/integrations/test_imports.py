"""An integration is installed without the rest of the project, so it may import none of it."""

import ast
from pathlib import Path

import pytest

INTEGRATIONS = Path(__file__).parents[2] / "integrations"
PROJECT = {"app", "bootstrap", "integrations", "tests", "warmtalk"}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", ["agents", "comfyui"])
def test_it_imports_nothing_from_the_rest(folder):
    imported = {name for path in (INTEGRATIONS / folder).rglob("*.py") for name in imported_packages(path)}
    assert imported and not imported & PROJECT
