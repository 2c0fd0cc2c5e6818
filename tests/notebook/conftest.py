"""Imports wait until a fixture needs them, since some environments that collect these tests lack Jupyter."""

import sys

import pytest


@pytest.fixture(scope="session")
def kernels(pytestconfig, tmp_path_factory):
    from support.kernel import Kernel, install_release

    cache = getattr(pytestconfig, "cache", None)
    folder = cache.mkdir("kernels") if cache else tmp_path_factory.mktemp("kernels")
    running = {}

    def fresh(release):
        if release == "colab" and sys.version_info >= (3, 15):
            pytest.skip("Colab's IPython does not start on this Python")
        if release not in running:
            running[release] = Kernel(install_release(release, folder))
            running[release].run("%load_ext pgworld")
        kernel = running[release]
        kernel.run("%world stop\n%reset -f\nimport os, sys, time, torch\n%world 4")
        kernel.hold_output()
        kernel.strays.clear()
        return kernel

    yield fresh
    for kernel in running.values():
        kernel.__exit__()


@pytest.fixture
def kernel(kernels):
    """The installed ipykernel, with a new world of four ranks."""
    yield (kernel := kernels("ipykernel7"))
    assert not kernel.strays


@pytest.fixture(params=["ipykernel7", "ipykernel6", "colab"])
def each_kernel(request, kernels):
    yield (kernel := kernels(request.param))
    assert not kernel.strays
