# On Debian, each target installs all that it needs, including system packages.
# Where the Python of .python-version is missing, as on a Pi, the system's python3 is used.
PYTHON ?= $(or $(shell command -v python$(file < .python-version)),python3)
VENV ?= .venv
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# Every test that needs torch is in this directory.
TRAINING_TESTS := tests/tools/training

DEMO_PACKAGES := python3-venv
TEST_PACKAGES := $(DEMO_PACKAGES) python3-dev gcc g++ git libasound2-dev mosquitto mosquitto-clients \
	sox libsox-fmt-base flac openssl mtools e2fsprogs dosfstools fdisk openssh-client openssh-server shellcheck systemd

# Installs whichever of the named Debian packages are missing. The tests start servers of their own
# on loopback, so a server that was installed only for them is not left listening.
define debian
@missing=$$(for name in $(1); do \
	dpkg-query -W -f='$${Status}' $$name 2>/dev/null | grep -q 'ok installed' || echo $$name; done); \
if [ -n "$$missing" ] && command -v apt-get >/dev/null; then \
	$(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive \
	apt-get install -y -qq --no-install-recommends $$missing || exit; \
	for name in $$missing; do case $$name in mosquitto|openssh-server) \
		[ ! -d /run/systemd/system ] || $(SUDO) systemctl disable --now \
			$$(echo $$name | sed s/openssh-server/ssh/);; esac; done; fi
endef

.PHONY: demo test test-training lint typecheck setup setup-training

demo: $(VENV)/base-installed
	@$(BIN)/shoutwatch demo

# There are more workers than cores, because many tests wait for a server or a sensor process.
test: lint
	$(BIN)/pytest --numprocesses 3 --dist worksteal --ignore $(TRAINING_TESTS)

test-training: setup-training
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(TRAINING_TESTS)

# Resolving numpy's overloads takes most of mypy's time, so `lint` treats numpy as untyped.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=mk/untyped $(BIN)/mypy --no-warn-unused-ignores --cache-dir .mypy_cache/lint

typecheck: setup
	$(BIN)/mypy

setup: $(VENV)/test-installed

setup-training: $(VENV)/training-installed

$(VENV)/base-installed: pyproject.toml
	$(call debian,$(DEMO_PACKAGES))
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

# Few of the installed modules are used, so they are compiled on import, and the bytecode is kept
# for the hundreds of processes that the tests start.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/test-installed: $(VENV)/base-installed Makefile
	$(call debian,$(TEST_PACKAGES))
	$(BIN)/pip install -q --no-compile -e '.[alsa,tools,test]'
	touch $@

# torch is pinned so that seeded training is reproducible.
$(VENV)/training-installed: $(VENV)/test-installed
	$(BIN)/pip install -q --no-compile -e '.[train]' torch==2.16.0
	touch $@

include $(wildcard mk/*.mk)
