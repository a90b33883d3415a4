"""A batch: a folder of JSON jobs, or a table. All are checked first, and a video that is there already is skipped."""

import hashlib
import json
import logging
import os
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from app.cli import remote, running
from app.cli.remote import BatchVideo
from app.cli.terminal import console, memory_explained
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.config.settings import Settings, format_settings, take_paths
from warmtalk.errors import GenerationError, InputError, UnavailableError, WarmtalkError, abbreviate
from warmtalk.media.write.mp4 import check_video_output
from warmtalk.media.write.seal import video_condition
from warmtalk.media.write.subtitles import srt_path, write_srt
from warmtalk.request.job_file import read_job_file
from warmtalk.request.job_table import read_table
from warmtalk.request.model_record import model_record
from warmtalk.request.provenance import input_hashes, is_retake, was_made_from
from warmtalk.request.request import Request
from warmtalk.speech import Voice
from warmtalk.system.digests import sha256_of
from warmtalk.system.outputs import file_identity

log = logging.getLogger(__name__)

MAX_UNAVAILABLE = 3  # jobs in a row for which something, such as the speech server, does not answer


class Entry(NamedTuple):
    label: str  # in messages
    output: str  # the name of its video
    read: Callable[[], Request]


def folder_entries(folder: Path, settings: Settings, profile: Profile) -> list[Entry]:
    """Each NAME.json becomes NAME.mp4, in order of name."""
    files = sorted(file for file in folder.glob("*.[jJ][sS][oO][nN]") if not file.name.startswith("."))
    if not files:
        raise InputError(f"The folder {folder} holds no .json job.")
    return [Entry(file.name, f"{file.stem}.mp4", partial(read_job_file, file, settings, profile)) for file in files]


def table_entries(table: Path, settings: Settings, source: Path | None) -> list[Entry]:
    return [
        Entry(f"{table.name}, row {row.number}", row.output, partial(row.to_request, table.parent, settings, source))
        for row in read_table(table)
    ]


def run_batch(
    entries: list[Entry], folder: Path, profile: Profile, voice: Voice, server: remote.Server | None, overwrite: bool
) -> None:
    """An entry that is refused, or fails, is reported, and the others are still made."""
    if not folder.is_dir():
        check_video_output(folder, overwrite=True)  # that it can be created
        if folder.exists() or folder.suffix.lower() == ".mp4":
            raise InputError(f"For a batch of jobs, -o must name a folder, not {folder}.")
    if not server:
        check_weights_folder(profile)
    with ExitStack() as stack:
        batch = _Batch(profile, voice, server, overwrite, stack)
        videos = batch.read(entries, folder)
        missing = batch.check(videos)
        if all(entry.label in batch.failed for entry in entries):
            raise InputError(f"No job in this batch of {len(entries)} can run.")
        if skipped := sum(video.label not in batch.failed for video in videos) - len(missing):
            console.print(f"{skipped} of {len(videos)} videos are in {folder} already, and are skipped.")
        if missing:
            stack.enter_context(_output_folder(folder))
            batch.make(missing)
    if failed := [entry.label for entry in entries if entry.label in batch.failed]:
        raise GenerationError(f"{len(failed)} of {len(entries)} jobs made no video: {abbreviate(failed, 20)}.")


class _Batch:
    def __init__(
        self, profile: Profile, voice: Voice, server: remote.Server | None, overwrite: bool, recordings: ExitStack
    ) -> None:
        self.profile, self.voice, self.server, self.overwrite = profile, voice, server, overwrite
        self.recordings = recordings  # of the texts, until the batch ends
        self.failed: set[str] = set()
        self._sha256 = cache(sha256_of)
        self._speaking_voice = self.server.voice() if self.server else self.voice
        self._model = self.server.model_record() if self.server else model_record(self.profile)
        self._unavailable_in_a_row = 0
        self._spoken: dict[str, Request] = {}  # by label, since an entry's takes share their speech

    def read(self, entries: list[Entry], folder: Path) -> list[BatchVideo]:
        videos: dict[str, BatchVideo] = {}
        for label, output, read in entries:
            with self._reporting(label):
                request = read()
                takes = request.settings.each_take()
                for settings, path in zip(takes, take_paths(folder / output, len(takes)), strict=True):
                    video = BatchVideo(label, replace(request, settings=settings), path)
                    # On macOS and Windows, and on many shared drives, C.mp4 is c.mp4.
                    other = videos.setdefault(unicodedata.normalize("NFD", path.name).casefold(), video)
                    if other is not video:
                        alike = "" if other.output == path else f", which many disks do not tell from {path.name}"
                        raise InputError(
                            f"{other.label} already writes {other.output.name}{alike}: give this one another name."
                        )
        return [video for video in videos.values() if video.label not in self.failed]

    def check(self, videos: list[BatchVideo]) -> list[BatchVideo]:
        """Those that are not there yet, and are not refused."""
        paths = {path for video in videos for path in video.request.input_paths}
        inputs = {file_identity(path): [path] for path in paths}  # so that no output is compared with every input
        missing = []
        for video in videos:
            with self._reporting(video.label):
                if video.output.parent.exists():
                    same_file = inputs.get(file_identity(video.output), [])
                    srt, subtitles = srt_path(video.output), video.request.settings.subtitles
                    if not same_file and self._is_made(video):
                        if subtitles and not srt.exists():
                            write_srt(video.output)
                        continue
                    at_risk = [*same_file, *inputs.get(file_identity(srt), [])]
                    check_video_output(video.output, at_risk, overwrite=self.overwrite, subtitles=subtitles)
                    self._protect_retake(video)
                if video.label not in self.failed:
                    missing.append(self._with_digest(video) if self.server else self._read_ahead(video))
        return [video for video in missing if video.label not in self.failed]

    def make(self, videos: list[BatchVideo]) -> None:
        if self.server:
            remote.run_batch(self.server, videos, self._reporting, self._is_made, self.overwrite)
            return
        pipeline = running.load(self.profile)
        for number, (label, request, output, _) in enumerate(videos, 1):
            console.print(f"Job {number} of {len(videos)}: {label}")
            with self._reporting(label):
                running.generate_locally(
                    pipeline, running.read_inputs(request, self.profile, self.voice), output, self.overwrite
                )

    def _read_ahead(self, video: BatchVideo) -> BatchVideo:
        """With its text spoken. Its inputs are read and dropped, so that only one video's are held at a time."""
        if video.label not in self._spoken:
            spoken = running.spoken(video.request, self.profile, self.voice)
            self._spoken[video.label] = self.recordings.enter_context(spoken)
        request = replace(self._spoken[video.label], settings=video.request.settings)
        inputs = running.read_inputs(request, self.profile, self.voice)
        for note in inputs.notes:
            log.warning("%s: %s", video.label, note)
        if inputs.dub:  # so that its faces are found only once
            request = self._spoken[video.label] = replace(request, track=inputs.dub.plan.track)
        return video._replace(request=request)

    def _is_made(self, video: BatchVideo) -> bool:
        if not os.path.isfile(video.output):  # noqa: PTH113  (pathlib's raises on a name that is too long)
            return False
        if not was_made_from(video.output, self._hashes(video.request), video.request.settings, self._model):
            return False
        if (condition := video_condition(video.output)) == "damaged":
            log.warning("%s: %s is damaged, and is made again.", video.label, video.output)
        return condition == "intact"

    def _protect_retake(self, video: BatchVideo) -> None:
        """A retake that was put in the place of a job's video is the user's work, which the batch cannot make again."""
        if self.overwrite or "continue_from" in video.request.files or not video.output.exists():
            return
        if is_retake(video.output) and video_condition(video.output) == "intact":
            raise InputError(f"{video.output} is a retake that differs from this job: replace it with --overwrite.")

    def _hashes(self, request: Request) -> dict[str, str]:
        hashes = input_hashes(request, self._speaking_voice, self._sha256)
        if self.server:
            hashes.pop("voice", None)  # of a file here that has the name of the server's
        return hashes

    def _with_digest(self, video: BatchVideo) -> BatchVideo:
        described = self._hashes(video.request), format_settings(video.request.settings), str(video.output.resolve())
        return video._replace(digest=hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest())

    @contextmanager
    def _reporting(self, label: str) -> Iterator[None]:
        try:
            with memory_explained():
                yield
        except WarmtalkError as error:
            self.failed.add(label)
            has_label = str(error).startswith((f"{label} ", f"In {label},"))
            console.print(str(error) if has_label else f"{label}: {error}", style="red")
            self._unavailable_in_a_row = self._unavailable_in_a_row + 1 if isinstance(error, UnavailableError) else 0
            if (
                self._unavailable_in_a_row >= MAX_UNAVAILABLE and not self.server
            ):  # a server's status tells if it is gone
                raise UnavailableError(
                    f"The batch stops, since {MAX_UNAVAILABLE} jobs in a row failed this way."
                ) from error
        else:
            self._unavailable_in_a_row = 0


@contextmanager
def _output_folder(folder: Path) -> Iterator[None]:
    """Create the folder, and remove it again if it is new and gets no video."""
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
