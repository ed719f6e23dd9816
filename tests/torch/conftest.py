import pytest

from tests.support.frameworks import import_or_skip


@pytest.fixture(autouse=True)
def _seed_torch():
    import_or_skip("torch").manual_seed(0)
