"""The face detector's file. Only finding faces needs it, so a restore that cannot fetch it still succeeds."""

import hashlib
import os
import urllib.request
from collections.abc import Callable
from http.client import HTTPException

from bootstrap.restore.step import Event, Note
from warmtalk.config.profile import Profile
from warmtalk.system.atomic import write_atomically

URL = (
    "https://raw.githubusercontent.com/ShiqiYu/libfacedetection.train/"
    "0047ac24afb1a50a0c6105001c89d1b5b805dbf1/onnx/yunet_n_dynamic.onnx"
)
SHA256, BYTES = "104ee26c71d5c270ce79a6b3dced91c91013260d29a6bf18f9296c5b8c4c2b12", 322_906


def fetch_face_detector(profile: Profile, on_event: Callable[[Event], None]) -> None:
    """Unless the profile names its own, the weights are stand-ins, or the machine is meant to be offline."""
    path = profile.paths.face_detector
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    if profile.face_detector or profile.weights_kind != "published" or is_offline:
        return
    try:
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256:
            return
        with urllib.request.urlopen(URL, timeout=10) as response:
            content = response.read(BYTES)
        if hashlib.sha256(content).hexdigest() != SHA256:
            raise OSError("it came with the wrong hash")
        write_atomically(path, content)
    except (OSError, HTTPException) as error:
        text = f"The face detector could not be fetched ({error}). Until it is, `warmtalk dub` needs --boxes."
        on_event(Note("weights", text, warning=True))
