# The dashboard's opt-in checks. See docs/dashboard.md.
SCREENSHOTS ?= build/screenshots

.PHONY: dashboard-check dashboard-journey dashboard-kills dashboard-scale dashboard-screenshots

dashboard-check: dashboard-journey dashboard-kills dashboard-scale

dashboard-journey: setup
	$(call debian,chromium)
	$(BIN)/pytest -s tests/dashboard/end_to_end.py tests/dashboard/feedback.py tests/dashboard/browser*.py

dashboard-kills: setup
	PYTHONPATH=tests $(BIN)/python tests/dashboard/crash_recovery.py

dashboard-scale: setup
	PYTHONPATH=tests $(BIN)/python tests/dashboard/scale.py

# Every page, to look at after a change. docs/dashboard.png is among them.
dashboard-screenshots: setup
	$(call debian,chromium)
	PYTHONPATH=tests $(BIN)/python tests/dashboard/screenshots.py $(SCREENSHOTS)
