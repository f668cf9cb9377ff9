PEERS := build/peers

.PHONY: bench-jobs bench-detection bench-media bench-precision

bench-jobs: environment $(PEERS)/.installed ## Time whole jobs beside Ray Data, Dask and sentence-transformers
	for job in mobilenet_v2 resnet18 camera sentences table forest; do \
	    $(RUN) python -m benchmarks.jobs $$job --peers $(PEERS)/bin/python || exit; \
	done
	$(RUN) python -m benchmarks.jobs mobilenet_v2 --peers $(PEERS)/bin/python --memory --rounds 1

bench-detection: environment ## Time photos to boxes beside a plain loop, and compare the boxes
	$(RUN) python -m benchmarks.detection

bench-media: environment ## Time video and sound jobs beside plain loops, and two workers beside one
	for job in video every-third workers clips recording; do \
	    $(RUN) python -m benchmarks.media $$job || exit; \
	done

$(PEERS)/.installed: | environment
	$(RUN) uv venv --allow-existing $(PEERS)
	$(RUN) uv pip install --python $(PEERS)/bin/python \
	    onnxruntime pillow pandas skl2onnx 'ray[data]' 'dask[distributed]' sentence-transformers
	touch $@

bench-precision: environment ## Measure the accuracy and speed of --precision auto, beside ONNX Runtime
	$(RUN) python -m benchmarks.precision accuracy
	$(RUN) python -m benchmarks.precision speed
