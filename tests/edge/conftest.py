import pytest

from rigs.site import SensorSite


@pytest.fixture
def site(tmp_path):
    with SensorSite(tmp_path) as running_site:
        yield running_site
