# Cameras, against a real RTSP server on loopback. See docs/cameras.md.

MEDIAMTX ?= mediamtx
STREAM_CHECKS := streams-codecs streams-faults streams-eight
.PHONY: test-streams $(STREAM_CHECKS)

test-streams: $(STREAM_CHECKS)

$(STREAM_CHECKS): streams-%: setup
	PYTHONPATH=tests $(BIN)/python tests/streams/check.py $* --mediamtx "$(MEDIAMTX)" --corpus "$(CORPUS)"
