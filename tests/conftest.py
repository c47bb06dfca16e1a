import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the user's kernel cache out of the tests and of the processes that they start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCROLLER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
