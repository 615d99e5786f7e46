# Measurements outside CI. Give YAMNET=path/to/yamnet.tflite to compare with YAMNet.
# DAY is the output directory of tests/arm/day.py; it adds the cost of 24 hours.
ARM_ROOTS ?= build/arm
SPEED_OPTIONS = $(if $(YAMNET),--yamnet $(YAMNET)) $(if $(DAY),--day $(DAY))

.PHONY: speed bench arm arm-install-test

# Every table of docs/speed.md that depends on the weights.
speed: bench arm

bench: setup
	$(BIN)/shoutwatch-tools bench $(SPEED_OPTIONS) \
		--model default --model default:tflite-int --model paper

arm: setup $(ARM_ROOTS)/aarch64 $(ARM_ROOTS)/armhf
	$(call debian,qemu-user)
	$(BIN)/python tests/arm/check.py $(ARM_ROOTS) $(SPEED_OPTIONS)

# Runs install.sh on an emulated 32-bit system. docs/flashing.md says what it needs.
arm-install-test: $(ARM_ROOTS)/armhf

$(ARM_ROOTS)/armhf: pyproject.toml deploy/install.sh
	$(call debian,mmdebstrap arch-test qemu-user-static)
	tests/arm/install-armhf.sh $@

$(ARM_ROOTS)/aarch64: pyproject.toml | setup
	$(call debian,mmdebstrap)
	tests/arm/make-aarch64-root.sh $@ $(BIN)/python
