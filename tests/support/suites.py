"""Runs a small test suite under pytest, to see what the plug-in makes of it."""

import sys
import textwrap

import pytest
from _pytest.pytester import SysModulesSnapshot

IMPORTS = """\
import logging, os, sys, time, unittest, warnings
from unittest import mock
import pytest, torch, torch.distributed as dist
import pgworld
from pgworld.testing import rank_fixture
"""


class Suite:
    def __init__(self, pytester):
        self.pytester = pytester

    def write(self, source):
        return self.pytester.makepyfile(test_suite=IMPORTS + textwrap.dedent(source))

    def run(self, source, *args):
        """In this process, which saves importing torch again."""
        self.write(source)
        return self.pytester.runpytest_inprocess("-p", "no:cacheprovider", "-p", "no:xdist", *args)


def _forget_suite(snapshot):
    for name in ("test_suite", "conftest", "helper"):
        sys.modules.pop(name, None)


@pytest.fixture
def suite(pytester, monkeypatch):
    # pytester would forget every module that a run imported, and torch's cannot be imported twice.
    monkeypatch.setattr(SysModulesSnapshot, "restore", _forget_suite)
    monkeypatch.delenv("CI", raising=False)  # pytest would repeat each failure in full in its summary.
    return Suite(pytester)
