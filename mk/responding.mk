# Notification, acknowledgement and escalation, end to end. See docs/alerts.md.

.PHONY: test-responding
test-responding: setup home-assistant-environment
	$(call debian,chromium)
	HOME_ASSISTANT_PYTHON=$(HA_VENV)/bin/python $(BIN)/pytest tests/responding/check.py
