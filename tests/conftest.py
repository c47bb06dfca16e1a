import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the user's kernel cache and tuning table out of the tests and their processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCROLLER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield
