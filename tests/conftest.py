import pytest


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the load tests at their full size")


@pytest.fixture
def scale(request):
    """Picks the quick or the full size of a load test."""
    return lambda quick, full: full if request.config.getoption("--long") else quick
