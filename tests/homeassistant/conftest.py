import pytest

from rigs.home_assistant import HOME_ASSISTANT_PYTHON
from rigs.site import SensorSite
from shoutwatch.package_data import get_data_directory


@pytest.fixture
def site(tmp_path):
    """A site whose broker has the shipped ACL. Home Assistant must log no warning in it."""
    if not HOME_ASSISTANT_PYTHON:
        pytest.skip("opt-in: make test-home-assistant")
    with SensorSite(tmp_path) as sensor_site:
        acl = (get_data_directory("deploy") / "mosquitto/acl").read_text()
        users = {name: name for name in ("yard", "hall", "attic", "alerts", "homeassistant")}
        sensor_site.start_broker(users=users, acl=acl, default_user="homeassistant")
        yield sensor_site
        log_lines = (tmp_path / "home.log").read_text().splitlines()
    assert not [line for line in log_lines if "components.mqtt.client" not in line]
