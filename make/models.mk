SEED := 0
FUZZED := $(if $(EDGEPOOL_TEST_DATA),$(wildcard $(addprefix $(EDGEPOOL_TEST_DATA)/corpus/models/, \
    mnist.onnx silero_vad.onnx lstm_mnist_int8.tflite tiny_kws_*.tflite mp_blazeface.tflite)))
FULL += fuzz

.PHONY: fuzz bench-corpus operator-tables

fuzz: environment ## Load and run 20,000 damaged models; SEED=N gives others
	$(RUN) python -W ignore -m tests.scheduler.importers.fuzz --seed $(SEED) $(FUZZED)

bench-corpus: environment ## Time the models under EDGEPOOL_TEST_DATA beside their own runtimes
	$(RUN) python -m benchmarks.corpus

operator-tables: environment ## Write the tables of docs/operators.md from the importers
	$(RUN) python -m tests.scheduler.importers.operator_tables
