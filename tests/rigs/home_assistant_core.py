"""Home Assistant's core with MQTT and automations only, run by Home Assistant's own Python.

Each line on stdin is a request in JSON, answered by a line on stdout. It listens on no port and
discovers nothing: its one connection is to the test's broker.
"""

import asyncio
import json
import logging
import sys
from types import MappingProxyType

from homeassistant.setup import async_setup_component

from homeassistant import bootstrap, config_entries, core, loader


def make_mqtt_entry(port):
    login = {"username": "homeassistant", "password": "homeassistant"}
    return config_entries.ConfigEntry(
        domain="mqtt",
        title="broker",
        data={"broker": "127.0.0.1", "port": port, "protocol": "5", **login},
        options={},
        source="user",
        version=2,
        minor_version=1,
        unique_id=None,
        discovery_keys=MappingProxyType({}),
        subentries_data=None,
    )


async def set_up_home_assistant(config_directory, port, automation, notifications):
    hass = core.HomeAssistant(config_directory)
    hass.config.skip_pip = True
    hass.config.components |= {"http", "file_upload"}  # MQTT needs them only for its set-up form
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    hass.services.async_register("notify", "phone", lambda call: notifications.append(call.data))
    for name in "homeassistant", "mqtt", "automation":
        assert await async_setup_component(hass, name, {"automation": [automation]})
    if not hass.config_entries.async_entries("mqtt"):
        await hass.config_entries.async_add(make_mqtt_entry(port))
    return hass


async def main(config_directory, port, automation):
    notifications = []
    hass = await set_up_home_assistant(
        config_directory, int(port), json.loads(automation), notifications
    )
    while line := await asyncio.to_thread(sys.stdin.readline):
        request = json.loads(line)
        if "start" in request:
            await hass.async_start()
        if "fire" in request:
            hass.bus.async_fire(*request["fire"])
        if "call" in request:
            await hass.services.async_call(*request["call"], blocking=True)
        if "set" in request:
            hass.states.async_set(*request["set"])
        states = {s.entity_id: {**s.attributes, "state": s.state} for s in hass.states.async_all()}
        print(
            json.dumps({"states": states, "notifications": notifications}, default=str), flush=True
        )
    await hass.async_stop()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(main(*sys.argv[1:]))
