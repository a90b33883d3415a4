"""The engines' folder: what its plans were made from, which are whole, and on which GPU each gave its known answer.

Unlike a `Derived` folder it is mended a plan at a time, since building them all takes minutes.
"""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from bootstrap.restore.derived import RECORD
from bootstrap.restore.step import StepContext
from warmtalk.backends.tensorrt.recipe import TIMING_CACHE, answer_path, plan_path
from warmtalk.errors import abbreviate
from warmtalk.system.records import read_record, write_record

FORMAT = 1


class EngineStore:
    def __init__(self, context: StepContext, made_from: dict[str, Any], machine: str) -> None:
        self.folder = context.profile.paths.engines
        self._context, self._made_from, self._machine = context, json.loads(json.dumps(made_from)), machine
        self._record = read_record(self.folder / RECORD, FORMAT)

    def why_stale(self, partly_known: bool = False) -> str | None:
        """None if the folder is for exactly these inputs. With `partly_known`, only those given are compared."""
        if not (self.folder / RECORD).exists():
            return "not built yet"
        if not {"made_from", "plans"} <= self._record.keys():
            return "their record is damaged, or in another format"
        then, now = self._record["made_from"], self._made_from
        names = now.keys() if partly_known else now.keys() | then.keys()
        changed = sorted(name for name in names if then.get(name) != now.get(name))
        return f"{abbreviate(changed)} changed" if changed else None

    def damaged(self, plans: range) -> list[int]:
        """Or missing."""
        found = iter(self._context.sha256(*(path for plan in plans for path in self._files(plan))))
        return [plan for plan in plans if [next(found), next(found)] != self._entry(plan).get("sha256")]

    def unvalidated(self, plans: range) -> list[int]:
        return [plan for plan in plans if self._entry(plan).get("answered_on") != self._machine]

    def names(self, plans: list[int]) -> str:
        return abbreviate([plan_path(self.folder, plan).name for plan in plans])

    @property
    def per_channel(self) -> bool | None:
        """Which weight scales gave FP8 products here, once that has been tried."""
        return self._record.get("per_channel")

    @property
    def failure(self) -> str | None:
        """Why building or validating failed on this very machine."""
        return self._record.get("failure", {}).get(self._machine)

    def fingerprint(self) -> str:
        hashes = {name: entry["sha256"] for name, entry in self._record["plans"].items()}
        return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()

    def start_over(self) -> None:
        """The timings stay: TensorRT knows by itself which of them still apply."""
        (self.folder / RECORD).unlink(missing_ok=True)
        for path in self.folder.glob("*"):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != TIMING_CACHE:
                path.unlink()
        self._record = {}
        self._write(made_from=self._made_from, plans={})

    def built(self, plan: int) -> None:
        self._enter(plan, {"sha256": self._context.sha256(*self._files(plan))})

    def validated(self, plan: int) -> None:
        self._enter(plan, self._entry(plan) | {"answered_on": self._machine})

    def settle_scales(self, per_channel: bool) -> None:
        self._write(per_channel=per_channel)

    def note_failure(self, reason: str | None) -> None:
        self._write(failure={self._machine: reason} if reason else {})

    def _files(self, plan: int) -> tuple[Path, Path]:
        return plan_path(self.folder, plan), answer_path(self.folder, plan)

    def _entry(self, plan: int) -> dict[str, Any]:
        return self._record["plans"].get(plan_path(self.folder, plan).name, {})

    def _enter(self, plan: int, entry: dict[str, Any]) -> None:
        self._write(plans=self._record["plans"] | {plan_path(self.folder, plan).name: entry})

    def _write(self, **entries: Any) -> None:
        self._record |= entries
        write_record(self.folder / RECORD, FORMAT, self._record)
