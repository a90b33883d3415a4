import hashlib

import pytest

from bootstrap.restore import face_detector
from tests.support.loopback import QuietHandler, local_server
from warmtalk import Profile


@pytest.mark.parametrize(("served", "warning"), [(b"published", None), (b"other", "wrong hash"), (None, "404")])
def test_it_is_fetched_once_and_checked_or_else_left_out_with_a_warning(tmp_path, monkeypatch, served, warning):
    class Host(QuietHandler):
        def do_GET(self):
            self.send_response(200 if served else 404)
            self.end_headers()
            self.wfile.write(served or b"")

    profile, notes = Profile(workspace=tmp_path), []
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(face_detector, "SHA256", hashlib.sha256(b"published").hexdigest())
    with local_server(Host) as address:
        monkeypatch.setattr(face_detector, "URL", address)
        face_detector.fetch_face_detector(profile, notes.append)
    if warning:
        assert warning in notes[0].text and not profile.paths.face_detector.exists()
    else:
        face_detector.fetch_face_detector(profile, notes.append)  # the host is gone now
        assert (profile.paths.face_detector.read_bytes(), notes) == (b"published", [])
