"""`warmtalk jobs`: the queue of a server."""

import json
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import Overwrite
from app.cli.terminal import console
from warmtalk.errors import InputError

if TYPE_CHECKING:
    from warmtalk.client import Client

jobs = typer.Typer(no_args_is_help=True, help="List, fetch, cancel and delete the jobs on a server.")

Url = Annotated[str, typer.Option("--server", envvar="WARMTALK_SERVER", metavar="URL", help="The server's address.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="A job's id.", show_default=False)]
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Jobs' ids.", show_default=False)]
THIS_MACHINE = "http://localhost:7860"


@jobs.command("list")
def list_jobs(
    status: Annotated[str | None, typer.Option(metavar="NAME", help="Such as completed, or unfinished.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The most jobs to show.")] = 100,
    url: Url = THIS_MACHINE,
) -> None:
    """A line for each job, the newest first: its id, status, progress, time, length, and text or prompt."""
    with _client(url) as client:
        for job in islice(client.list(status), limit):
            about = "".join(each if each.isprintable() else " " for each in job["text"] or job["prompt"])
            when, length = datetime.fromtimestamp(job["created_at"]), f"{float(job['seconds']):>7.1f} s"
            print(f"{job['id']}  {job['status']:<11} {job['progress']:>3} %  {when:%F %H:%M} {length}  {about:.40}")


@jobs.command()
def get(
    job_id: Id,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Wait for the video, and write it here.")
    ] = None,
    overwrite: Overwrite = False,
    url: Url = THIS_MACHINE,
) -> None:
    """Show a job as JSON, or with -o fetch its video. Ctrl-C leaves the job running."""
    if overwrite and output is None:
        raise InputError("--overwrite has no effect without -o.")
    with _client(url) as client:
        job = client.get(job_id)
        if output is None:
            print(json.dumps(job, indent=2))
            return
        from app.cli.remote import fetch
        from warmtalk.media.write.mp4 import check_video_output

        check_video_output(output, overwrite=overwrite)
        if job["status"] == "cancelled":
            client.download(job_id, output, overwrite=overwrite)
            job = client.get(job_id)  # any windows that were damaged no longer count
            made = f"{job['windows_done']} of {job['windows']} windows"
            console.print(f"Wrote {output}, with the {made} that the job made before it was cancelled.", style="yellow")
        else:
            fetch(client, job_id, output, overwrite)


@jobs.command()
def cancel(job_ids: Ids, url: Url = THIS_MACHINE) -> None:
    """Stop jobs. Each keeps the windows that it has made."""
    with _client(url) as client:
        for job_id in job_ids:
            job = client.cancel(job_id)
            if job["status"] == "cancelled":
                console.print(f"{job_id} is cancelled.")
            elif job["status"] in ("queued", "in_progress"):
                console.print(f"{job_id} is a live session that has been told to end, and has not ended yet.")
            elif job["live"] and job["has_video"]:
                console.print(f"{job_id} has ended, and its recording is kept.")
            else:
                console.print(f"{job_id} had {job['status']} already.")


@jobs.command()
def delete(job_ids: Ids, url: Url = THIS_MACHINE) -> None:
    """Remove jobs and their files, whether or not they have ended."""
    with _client(url) as client:
        for job_id in job_ids:
            client.delete(job_id)
            console.print(f"{job_id} is deleted.")


def _client(url: str) -> "Client":
    from warmtalk.client import Client  # not at the top, so that --help stays quick

    return Client(url)
