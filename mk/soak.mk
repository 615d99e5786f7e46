# The sensor's long and opt-in checks. See docs/mqtt.md and docs/home-assistant.md.

SOAKS := soak-restarts soak-faults soak-memory soak-fleet
.PHONY: soak $(SOAKS) test-home-assistant home-assistant-environment

soak: $(SOAKS)

$(SOAKS): soak-%: setup
	PYTHONPATH=tests $(BIN)/python tests/soak/soak.py $*

# Home Assistant pins its own Python and libraries, so it gets an environment of its own.
HA_PYTHON ?= python3.14
HA_VENV ?= $(HOME)/.cache/shoutwatch/home-assistant

$(HA_VENV)/bin/hass:
	$(HA_PYTHON) -m venv $(HA_VENV)
	$(HA_VENV)/bin/pip install --quiet --no-compile homeassistant==2026.12.4 \
		paho-mqtt==2.1.0 aiohasupervisor==0.11.0

home-assistant-environment: $(HA_VENV)/bin/hass

test-home-assistant: setup home-assistant-environment
	HOME_ASSISTANT_PYTHON=$(HA_VENV)/bin/python $(BIN)/pytest tests/homeassistant
