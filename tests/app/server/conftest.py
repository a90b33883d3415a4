from contextlib import closing

import pytest

from tests.support.service import api_client, open_service


@pytest.fixture
def service(tmp_path):
    with closing(open_service(tmp_path, queue=4, keep_days=1, hosts=("Studio.test",))) as service:
        yield service


@pytest.fixture
def http(service):
    return api_client(service)
