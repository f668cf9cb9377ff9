.PHONY: bench-gpu bench-gpu-models

bench-gpu: environment ## Time memory-bound layers, loading and 10,000 runs on the OpenCL device
	$(RUN) python -m benchmarks.gpu_bandwidth
	$(RUN) python -m benchmarks.gpu_lifetime

bench-gpu-models: environment ## Time classifiers on an NVIDIA GPU beside PyTorch, which it fetches
	$(RUN) --with torch --with torchvision python -m benchmarks.gpu_models
