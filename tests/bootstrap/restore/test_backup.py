"""`warmtalk backup` and `--from`."""

import errno
import gzip
import hashlib
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from app.cli import main
from app.server.jobs.store import JobStore
from bootstrap.install.pins import ROOT
from bootstrap.restore.backup.index import INDEX
from bootstrap.restore.backup.pack import pack
from bootstrap.restore.backup.unpack import unpack
from bootstrap.restore.step import Note
from tests.support.damage import cut, remove, zero
from tests.support.hub import published_contents, publishing
from tests.support.permissions import open_to_others
from tests.support.restore import flip_a_byte, run_step
from tests.support.server import post
from tests.support.service import api_client, open_service
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError, UnavailableError
from warmtalk.weights import layout, manifest

GROUP = "cache/triton/KEY/__grp__kernel.json"
FILES = {
    "calibration/calibration.json": b"errors",
    "calibration-sample/sample-picture": b"my face",
    "prepared/block0.safetensors": bytes(range(256)) * 20,
    "engines/block0.plan": b"plan",
    "cache/cuda/kernel.cubin": b"cubin",
    "jobs/video_1/video.mp4": b"my video",
}
LEFT_OUT = (
    "weights/vae.pth",
    "proof/verdict.json",
    "server-token",
    "jobs/scratch/upload",
    "cache/triton/KEY/tmp.1/half",
)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in ("restore.lock", "digests.json"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def archive_of(profile, **options):
    pack(profile, output := io.BytesIO(), **options)
    return output.getvalue()


def unpacked(profile, archive):
    """The status, and the warnings as one text."""
    events = []
    state = unpack(profile, io.BytesIO(archive), "b.tar", events.append)
    return state.status, "\n".join(event.text for event in events if isinstance(event, Note))


def handmade(members, listed=None, **index):
    """An archive of `members`, each a TarInfo or a name, whose list of files agrees with them."""
    members = [tarfile.TarInfo(member) if isinstance(member, str) else member for member in members]
    entry = {"size": 0, "sha256": hashlib.sha256().hexdigest()}
    files = dict.fromkeys([member.name for member in members] if listed is None else listed, entry)
    content = json.dumps({"format": 1, "weights": "published", "files": files} | index).encode()
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w") as archive:
        first = tarfile.TarInfo(INDEX)
        first.size = len(content)
        archive.addfile(first, io.BytesIO(content))
        for member in members:
            archive.addfile(member)
    return output.getvalue()


@pytest.fixture
def old(tmp_path):
    """A workspace with a few bytes in each folder."""
    profile = Profile(workspace=tmp_path / "old")
    write(profile.home, FILES | dict.fromkeys(LEFT_OUT, b"left out"))
    write(profile.home, {GROUP: json.dumps({"child_paths": {"kernel.cubin": "/old/kernel.cubin"}}).encode()})
    for name in list(FILES)[:4]:
        record = {"files": {Path(name).name: hashlib.sha256(FILES[name]).hexdigest()}}
        (profile.home / name).with_name("record.json").write_text(json.dumps(record))
    with closing(JobStore(profile.paths)) as store:
        store.repair([])
    with closing(sqlite3.connect(profile.paths.job_database)) as database, database:
        database.execute("INSERT INTO jobs (id) VALUES ('video_1')")
    return profile


@pytest.fixture
def new(tmp_path):
    return Profile(workspace=tmp_path / "new")


def job_ids(profile):
    with closing(sqlite3.connect(profile.paths.job_database)) as database:
        return [job_id for (job_id,) in database.execute("SELECT id FROM jobs")]


@pytest.mark.parametrize("jobs", [False, True])
def test_it_carries_what_was_derived_and_nothing_else(old, new, jobs):
    archive = archive_of(old, jobs=jobs)
    assert b"left out" not in archive
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert b"torch" in tar.extractfile("VERSIONS.txt").read()
    assert unpacked(new, archive) == ("done", "")
    found = contents(new.home)
    assert {name: found[name] for name in FILES if name in found} == {
        name: content for name, content in FILES.items() if jobs or not name.startswith("jobs")
    }
    assert json.loads(found[GROUP])["child_paths"] == {"kernel.cubin": f"{(new.home / GROUP).parent}/kernel.cubin"}
    assert job_ids(new) == ["video_1"] if jobs else not new.paths.jobs.exists()


def test_it_replaces_only_the_derived_files_that_differ(old, new):
    archive = archive_of(old)
    unpacked(new, gzip.compress(archive))
    before, untouched = contents(new.home), (new.home / "engines/block0.plan").stat().st_ino
    write(new.home, {"prepared/block0.safetensors": b"other", "prepared/block1.safetensors": b"surplus"})
    assert unpacked(new, archive) == ("done", "")
    assert (contents(new.home), (new.home / "engines/block0.plan").stat().st_ino) == (before, untouched)


def test_a_workspaces_own_jobs_and_sample_are_kept(old, new):
    mine = {"jobs/video_2/video.mp4": b"mine", "calibration-sample/sample-picture": b"mine"}
    write(new.home, mine)
    _, warnings = unpacked(new, archive_of(old, jobs=True))
    assert {name: it for name, it in contents(new.home).items() if name.startswith(("jobs", "calibration-"))} == mine
    assert "jobs/ is not unpacked" in warnings and "calibration-sample/ is not unpacked" in warnings


def test_jobs_are_never_copied_from_or_into_a_running_server(old, new):
    with closing(JobStore(old.paths)):
        assert unpacked(new, archive_of(old))[0] == "done"
        with pytest.raises(UnavailableError, match="A server is using"):
            archive_of(old, jobs=True)
    archive = archive_of(old, jobs=True)
    new.paths.jobs.mkdir()
    with closing(JobStore(new.paths)), pytest.raises(UnavailableError, match="A server is using"):
        unpacked(new, archive)
    unpacked(new, archive)  # a queue that never had a job is no loss
    assert job_ids(new) == ["video_1"]


@pytest.fixture
def with_jobs(tmp_path):
    """A workspace that a server has used, and its completed job's video."""
    with closing(open_service(tmp_path / "used")) as service:
        job_id = post(api_client(service)).json()["id"]
        (video := service.queue.folders[job_id].video).write_bytes(b"my video")
        service.queue.finish(job_id, "completed", checksums={video.name: zlib.crc32(b"my video")})
    return service.profile, video


@pytest.mark.parametrize("damage", [remove, lambda path: zero(path, 0), lambda path: os.truncate(path, 0)])
def test_jobs_are_backed_up_without_their_database(with_jobs, new, damage):
    profile, video = with_jobs
    damage(profile.paths.job_database)
    events = []
    unpacked(new, archive_of(profile, jobs=True, on_event=events.append))
    assert "A server rebuilds it" in str(events)
    with closing(open_service(new.workspace)) as service:
        assert api_client(service).get(f"/v1/videos/{video.parent.name}/content").content == b"my video"


@pytest.mark.parametrize("damage", [remove, flip_a_byte])
@pytest.mark.parametrize("has_database", [True, False])
def test_a_damaged_video_is_named_and_replaces_no_good_copy(with_jobs, tmp_path, capsys, damage, has_database):
    def backup(name):
        status = main.run(["backup", str(tmp_path / name), "--jobs", "--workspace", str(profile.workspace)])
        return status, f"{video.parent.name}/video.mp4" in "".join(capsys.readouterr().err.split())

    profile, video = with_jobs
    assert backup("good.tar") == (0, False)
    good = (tmp_path / "good.tar").read_bytes()
    damage(video)
    if not has_database:
        remove(profile.paths.job_database)
    assert (backup("good.tar"), backup("other.tar")) == ((2, True), (0, True))
    assert (tmp_path / "good.tar").read_bytes() == good


def test_a_video_with_no_checksum_is_checked_by_decoding_it(new):
    with tarfile.open(ROOT / "tests/data/released/jobs.tar.xz") as archive:
        archive.extractall(new.home, filter="data")
    (video,) = new.paths.jobs.glob("*/video.mp4")
    for is_damaged in (False, True):
        events = []
        archive_of(new, jobs=True, on_event=events.append)
        assert ("missing or damaged" in str(events)) == is_damaged
        cut(video, video.stat().st_size * 2 // 3)


def test_a_backup_and_the_users_files_from_it_are_private(old, new, tmp_path, open_umask):
    with closing(sqlite3.connect(old.paths.job_database)) as database:  # as an older release deleted a job
        database.executescript(
            f"PRAGMA secure_delete = OFF; INSERT INTO jobs (job) VALUES ('{'deleted words' * 999}');"
            "DELETE FROM jobs WHERE id IS NULL"
        )
    file = tmp_path / "b.tar"
    assert main.run(["backup", str(file), "--jobs", "--workspace", str(old.workspace)]) == 0
    assert not open_to_others(file) and b"deleted words" not in file.read_bytes()
    unpacked(new, file.read_bytes())
    with tarfile.open(file) as archive:
        assert {archive.getmember(name).mode for name in FILES if name.startswith(("jobs", "calibration"))} == {0o600}
    assert not open_to_others(new.paths.jobs, new.paths.calibration_sample, new.paths.calibration)
    assert open_to_others(new.paths.prepared)


def test_a_cut_or_a_flipped_bit_anywhere_is_named_and_harms_nothing(old, new):
    archive = archive_of(old, jobs=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        offsets = [
            at for it in tar for at in (it.offset, it.offset + 130, it.offset_data, it.offset_data + it.size - 1)
        ]
    write(new.home, {"prepared/block0.safetensors": b"mine"})
    for at in offsets:
        for broken in (archive[:at], archive[:at] + bytes([archive[at] ^ 1]) + archive[at + 1 :]):
            with pytest.raises(InputError, match=r"^b\.tar is .*(cut short|damaged)"):
                unpacked(new, broken)
    assert contents(new.home) == {"prepared/block0.safetensors": b"mine"}
    assert not list(new.home.glob(".*"))


@pytest.mark.parametrize(
    "name", ["../out", "cache/../../out", "{tmp}/out", "weights/vae.pth", "proof/x", "server-token", "cache"]
)
@pytest.mark.parametrize("listed", [None, []])
def test_a_name_outside_its_folders_is_refused(new, tmp_path, name, listed):
    with pytest.raises(InputError, match="is damaged"):
        unpacked(new, handmade([name.format(tmp=tmp_path)], listed))
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_only_regular_files_are_unpacked(new, tmp_path, kind):
    link = tarfile.TarInfo("cache/link")
    link.type, link.linkname = kind, str(tmp_path)
    with pytest.raises(InputError, match="is damaged"):
        unpacked(new, handmade([link, "cache/link/out"]))
    assert contents(tmp_path) == {}


def test_a_link_in_the_workspace_is_not_followed_out_of_it(new, tmp_path):
    new.home.mkdir()
    new.paths.kernel_cache.symlink_to(tmp_path)
    with pytest.raises(InputError, match="a link out of the workspace"):
        unpacked(new, handmade(["cache/out"]))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("archive", "expected"),
    [
        (handmade([], format=2), "backup format 2, and this release reads 1"),
        (handmade([], weights="tiny"), "use --tiny"),
        (b"<html>Access denied</html>", "not a warmtalk backup"),
        (handmade(["cache/a"])[1024:], "does not begin with"),
    ],
    ids=["newer", "tiny", "html", "another tar"],
)
def test_another_kind_of_file_is_refused_at_once(new, archive, expected):
    with pytest.raises(InputError, match=expected):
        unpacked(new, archive)
    assert not new.home.exists()


def test_too_little_disk_is_named_before_or_during_the_unpacking(old, new, monkeypatch):
    with pytest.raises(UnavailableError, match="of disk is needed"):
        unpacked(new, handmade([], files={"prepared/a": {"size": 10**16, "sha256": ""}}))

    def exceed(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    archive = archive_of(old)
    monkeypatch.setattr(shutil, "copyfileobj", exceed)
    with pytest.raises(UnavailableError, match=r"quota exceeded\): it takes"):
        unpacked(new, archive)
    assert contents(new.home) == {}


def test_a_file_that_changes_meanwhile_fails_the_backup(old):
    def change(event):
        if getattr(event, "label", None) == "write":
            write(old.home, {"engines/block0.plan": b"PLAN"})

    with pytest.raises(UnavailableError, match="changed while"):
        archive_of(old, on_event=change)


def test_a_failed_backup_is_one_sentence_and_keeps_the_earlier_file(old, new, tmp_path, capsys):
    def backup(profile, file):
        return main.run(["backup", str(file), "--workspace", str(profile.workspace)]), capsys.readouterr().err

    assert backup(old, tmp_path / "b.tar")[0] == 0
    earlier = (tmp_path / "b.tar").read_bytes()
    failures = {"does not exist": backup(old, tmp_path / "no/b.tar"), "No space left": backup(old, "/dev/full")}
    flip_a_byte(old.home / "prepared/block0.safetensors")
    failures["block0.safetensors missing or damaged"] = backup(old, tmp_path / "b.tar")
    failures["nothing to back up"] = backup(new, tmp_path / "b.tar")
    for expected, (status, message) in failures.items():
        assert (status, expected in message, message.count("\n")) == (2, True, 1), message
    assert (tmp_path / "b.tar").read_bytes() == earlier


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("restore --from gone.tar", "gone.tar cannot be read"),
        ("up --from gone.tar", "gone.tar cannot be read"),
        ("restore --check --from b.tar", "cannot go with"),
    ],
)
def test_a_bad_command_line_is_refused(new, capsys, arguments, expected):
    assert main.run([*arguments.split(), "--workspace", str(new.workspace)]) == 2
    assert expected in capsys.readouterr().err


def test_up_unpacks_before_it_opens_the_jobs(old, new, tmp_path, monkeypatch):
    (tmp_path / "b.tar").write_bytes(archive_of(old, jobs=True))
    served = []
    monkeypatch.setattr("app.cli.serve._serve", lambda profile, *_: served.extend(job_ids(profile)))
    assert main.run(["up", "--from", str(tmp_path / "b.tar"), "--workspace", str(new.workspace)]) == 0
    assert served == ["video_1"]


def test_through_a_pipe_a_tiny_restore_needs_no_dit_and_redoes_nothing(prepared, tmp_path):
    def start(workspace, *arguments, **streams):
        command = [sys.executable, "-m", "warmtalk", *arguments, "--tiny", "--workspace", workspace]
        return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, **streams)

    new = replace(prepared, workspace=tmp_path / "new")
    with (
        start(prepared.workspace, "backup", "-") as writer,
        start(new.workspace, "restore", "--from", "-", "--only", "weights", "--json", stdin=writer.stdout) as reader,
    ):
        steps = json.load(reader.stdout)["steps"]
    assert (writer.returncode, reader.returncode) == (0, 0)
    assert [(step["name"], step["status"]) for step in steps] == [("backup", "done"), ("weights", "done")]
    assert not any((new.weights_folder / path).exists() for path in (*manifest.DIT_SHARDS, layout.SINGLE_ADAPTER))
    assert [run_step(step, new)[0].status for step in ("calibrate", "prepare")] == ["ok", "ok"]


def test_after_a_backup_the_hub_is_asked_for_no_part_of_the_dit(prepared, tiny_folder, tmp_path, monkeypatch):
    """The tiny files stand for the published ones, and so does what was derived from them."""
    old, new = Profile(workspace=prepared.home), Profile(workspace=tmp_path / "new")
    published = published_contents(tiny_folder)
    with publishing(published, monkeypatch) as hub:
        unpacked(new, archive_of(old))
        state, _ = run_step("weights", new)
        assert state.status == "done", state.detail
        assert not [name for name in hub.requests if name.startswith(("diffusion_", "infinitetalk", "lightx2v"))]
        assert (new.weights_folder / layout.TEXT_ENCODER).read_bytes() == published[layout.TEXT_ENCODER]

        flip_a_byte(new.paths.prepared / "block0.safetensors")
        state, _ = run_step("weights", new, check=True)
        assert (state.status, "diffusion_pytorch_model" in state.detail) == ("needed", True)
