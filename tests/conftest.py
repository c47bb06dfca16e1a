"""Tests emulate unless they are marked `gpu`, and never touch the user's files."""

import os

import pytest

from rocroller import UnsupportedError

USERS_EMULATE = os.environ.get("ROCROLLER_EMULATE", "")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Variables, and not settings, so that the tests' own processes get them too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCROLLER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("ROCROLLER_EMULATE", "1")
        patch.setenv("ROCROLLER_ENFORCE_GRAPH_CONSTRAINTS", "1")
        yield


@pytest.fixture(autouse=True)
def gpu_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("ROCROLLER_EMULATE", USERS_EMULATE)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A `gpu` test takes whichever chip there is, which may lack a matrix unit or a type."""
    try:
        return (yield)
    except UnsupportedError as lack:
        if item.get_closest_marker("gpu"):
            pytest.skip(str(lack))
        raise
