ARM := build/arm
FULL += $(ARM)/python

.PHONY: test-arm $(ARM)/python

test-arm: $(ARM)/python ## Run the kernels as Cortex-A53 and A76, and an Arm worker, under emulation
	$(RUN) pytest -m arm tests/arm

$(ARM)/python: environment
	@scripts/require-packages qemu-user-static
	@scripts/arm-python $(ARM)

.PHONY: bench-arm
bench-arm: environment ## Model the tile's share of peak on Arm cores with llvm-mca
	@scripts/require-packages llvm-19
	$(RUN) python -m benchmarks.arm_model
