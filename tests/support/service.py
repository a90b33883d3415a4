"""The server's queue and API in this process. No worker is started, so jobs stay queued."""

from starlette.testclient import TestClient

from app.server.config import ServerConfig
from app.server.http.app import build_api
from app.server.service import Service
from warmtalk import Limits, Profile
from warmtalk.speech import Voice

PROFILE = {"sizes": ("32x32",), "window": 17, "motion_frames": 5}


def open_service(workspace, profile=PROFILE, **serving):
    profile = Profile(workspace=workspace, limits=Limits(upload_gb=0.001), **profile)
    return Service(profile, ServerConfig(**serving), Voice())


def api_client(service, token=None):
    return TestClient(build_api(service, token), base_url="http://localhost:7860")
