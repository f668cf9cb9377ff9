OLDEST := build/oldest
FULL += test-oldest

# These use the cases and operators of the locked onnx, or install the locked versions.
NOT_ON_OLDEST := scheduler/importers/onnx/test_suite.py::test_each_case \
    scheduler/importers/test_bad_files.py::test_damaged_files_never_crash \
    scheduler/importers/test_docs.py test_release.py::test_the_readme_runs
# Its pixels were recorded with Pillow 13, whose resize rounds a few of them another way.
NOT_ON_OLDEST += edgepool/recipes/test_processors.py::test_the_pixels_are_the_processors_own[DPT
# Its oracle is np.pad, which in NumPy 1 reflects wrongly where a pad is wider than the array.
NOT_ON_OLDEST += ops/kernels/test_movement.py::test_pad_agrees_with_numpy
# An old onnx's converter breaks a Reshape from before opset 5, so such a model is refused.
NOT_ON_OLDEST += scheduler/importers/onnx/test_operators.py::test_an_opset_before_7
# These sweep OpenCL C, Redis's own files, or kernels and faults that other tests cover.
NOT_ON_OLDEST += ops/opencl/test_oclgrind.py ops/opencl/test_variants.py \
    ops/opencl/test_verification.py ops/neon/test_other_instruction_sets.py \
    ops/neon/test_sources.py scheduler/broker/test_power_cuts.py scheduler/client/test_chaos.py

.PHONY: oldest-environment test-oldest test-beside

oldest-environment: environment
	env uv venv --quiet --clear --python 3.11 $(OLDEST)/venv
	env uv pip compile --quiet --python $(OLDEST)/venv --resolution lowest-direct --all-extras \
	    --only-binary :all: pyproject.toml >$(OLDEST)/versions.txt
	env uv pip install --quiet --python $(OLDEST)/venv --constraints $(OLDEST)/versions.txt \
	    --editable . --group dev

# The kernel cache is its own, so that the oldest Numba and LLVM really compile the kernels.
test-oldest: oldest-environment ## Run the tests on the oldest version of each dependency
	EDGEPOOL_CACHE=$(CURDIR)/$(OLDEST)/cache EDGEPOOL_TEST_DATA= EDGEPOOL_TEST_EXAMPLES=4 \
	    EDGEPOOL_OPENCL_TUNING=0 $(OLDEST)/venv/bin/python -m pytest -k 'not (kernels and opencl)' \
	    $(NOT_ON_OLDEST:%='--deselect=tests/%')

# These tests are slow ones, so test-full runs them too.
test-beside: environment ## Install beside the newest transformers, ultralytics and pandas
	$(RUN) pytest -m slow tests/test_release.py -k beside
