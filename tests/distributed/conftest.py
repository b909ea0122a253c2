import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    started = Ranks(4, tmp_path_factory.mktemp("ranks"))
    yield started
    started.close()
