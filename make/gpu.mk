.PHONY: bench-gpu bench-gpu-models bench-gpu-job

bench-gpu: environment ## Time memory-bound layers, loading and 10,000 runs on the OpenCL device
	$(RUN) python -m benchmarks.gpu_bandwidth
	$(RUN) python -m benchmarks.gpu_lifetime

bench-gpu-models: environment ## Time classifiers on an NVIDIA GPU beside PyTorch, which it fetches
	$(RUN) --with torch --with torchvision python -m benchmarks.gpu_models

bench-gpu-job: environment ## Time 20,000 photos through ResNet-50 beside a PyTorch DataLoader
	$(RUN) --with torch --with torchvision python -m benchmarks.gpu_job

RUSTICL := build/rusticl
FULL += test-rusticl
.PHONY: test-rusticl

# Mesa takes seconds to build a kernel, so the sweeps are short and nothing is tuned.
test-rusticl: environment ## Run the OpenCL kernels on Mesa's compiler, as open Mali drivers do
	@$(RUN) scripts/rusticl-python $(RUSTICL)
	EDGEPOOL_OPENCL_TUNING=0 EDGEPOOL_TEST_EXAMPLES=4 $(RUSTICL)/bin/python -m pytest \
	    -m 'not arm' -k opencl tests/ops/kernels tests/ops/opencl/test_verification.py \
	    tests/ops/opencl/test_narrow.py \
	    tests/ops/opencl/test_variants.py::test_narrow_types_in_every_kernel_that_compares_them
