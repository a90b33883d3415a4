"""The schema is true to the server, and its page needs nothing else."""

import re
from contextlib import closing

import pytest
import schemathesis
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from schemathesis.checks import CHECKS, load_all_checks

from app.server.http.api import router
from tests.support.server import PICTURE, Server, post, speech
from tests.support.service import api_client, open_service
from warmtalk.config.settings import FORM_OPTIONS

# Not those that compare acceptance with the schema: it cannot say what is a picture, nor that "7" counts as 7.
CONFORMANCE = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]


def test_the_page_shows_every_route_and_setting_and_names_no_other_host(http):
    page = http.get("/docs").text
    assert [route.path for route in router.routes if f"</b> {route.path}<" not in page] == []
    assert [name for name in FORM_OPTIONS if f"<dt><code>{name}</code>" not in page] == []
    assert "<script" not in page and not re.search(r"//|url\(", page)
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r'id="(.*?)"', page))


def test_a_wrong_method_is_told_the_right_ones(http):
    response = http.put("/v1/videos")
    assert (response.status_code, response.headers["allow"]) == (405, "GET, POST")


@st.composite
def cases(draw, operation, mode):
    try:
        return draw(operation.as_strategy(generation_mode=mode))
    except ValueError as error:  # for a few invalid forms, schemathesis's own filter fails on its stand-in for a file
        if "Unsupported type: 'Binary'" not in str(error):
            raise
        reject()


def fuzz(schema, http, make_job, examples):
    """Half of the requests name a real job and bring real files, or none would get past the first check."""
    load_all_checks()
    schema.config.generation.update(modes=list(schemathesis.GenerationMode))
    answers = set()

    def fuzz_operation(operation, mode):
        @settings(
            max_examples=examples, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck
        )
        @given(cases(operation, mode), st.booleans())
        def run(case, is_real):
            nonlocal job_id
            if is_real and "{video_id}" in case.path:
                job_id = job_id if http.get(f"/v1/videos/{job_id}").is_success else make_job()
                case.path_parameters = {"video_id": job_id}
            if is_real and case.media_type == "multipart/form-data" and isinstance(case.body, dict):
                rest = {name: value for name, value in case.body.items() if name in FORM_OPTIONS}
                case.body = rest | {"input_reference": PICTURE.read_bytes(), "audio": speech(1)}
            response = case.call(headers={"Host": "localhost"})
            case.validate_response(response, checks=CHECKS.get_by_names(CONFORMANCE))
            answers.add((operation.label, response.status_code))
            for job in http.get("/v1/videos", params={"status": "unfinished"}).json()["data"]:
                http.post(f"/v1/videos/{job['id']}/cancel")

        run()

    job_id = make_job()
    for operation in (each.ok() for each in schema.get_all_operations()):
        fuzz_operation(operation, schemathesis.GenerationMode.POSITIVE)
        if operation.query or operation.body:
            fuzz_operation(operation, schemathesis.GenerationMode.NEGATIVE)
    return answers


def test_schemathesis_finds_no_fault(tmp_path):
    with closing(open_service(tmp_path)) as service:
        service.status.set_ready("CPU")
        http = api_client(service)
        schema = schemathesis.openapi.from_asgi("/openapi.json", http.app, headers={"Host": "localhost"})
        answers = fuzz(schema, http, lambda: http.post(f"/v1/videos/{post(http).json()['id']}/cancel").json()["id"], 4)
    assert answers >= {("GET /v1/videos/{video_id}", 200), ("POST /v1/videos", 400)}


@pytest.mark.soak
def test_schemathesis_finds_no_fault_in_a_running_server(tmp_path):
    with Server(tmp_path) as server:
        schema = schemathesis.openapi.from_url(f"{server.ready().url}/openapi.json")
        answers = fuzz(schema, server.http, lambda: server.ended(server.submit())["id"], 100)
        assert "Traceback" not in server.log
    assert {label for label, _ in answers} - {label for label, status in answers if status == 200} == {"GET /v1/proof"}
