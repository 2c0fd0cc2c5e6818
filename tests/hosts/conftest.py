import pytest
from support.hosts import HOSTS, SIZE, engines

import pgworld


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    with engines(SIZE, tmp_path_factory.mktemp("cluster")) as client:
        yield client


@pytest.fixture(params=HOSTS)
def host(request):
    return request.getfixturevalue("client") if request.param == "ipyparallel" else request.param


@pytest.fixture
def world(host):
    with pgworld.World(SIZE, host=host, timeout=120) as world:
        yield world


@pytest.fixture
def processes():
    with pgworld.World(2, host="processes", timeout=120) as world:
        yield world
