ARM := build/arm
FULL += $(ARM)/python

.PHONY: test-arm $(ARM)/python

test-arm: $(ARM)/python ## Run the kernels as Cortex-A53 and A76, and an Arm worker, under emulation
	$(RUN) pytest -m arm tests/arm

$(ARM)/python: environment
	@scripts/require-packages qemu-user-static
	@scripts/arm-python $(ARM)

.PHONY: bench-arm
bench-arm: environment ## Model edgepool's and its peers' cycles on Arm cores
	@scripts/require-packages gcc libc6-dev
	$(RUN) benchmarks/arm_cycles/setup
	$(RUN) python -m benchmarks.arm_cycles.table
