PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# A software Vulkan driver, for machines without a GPU. Set VK_DRIVER_FILES to use another.
MESA := $(CURDIR)/.venv-mesa
SOFTWARE_DRIVER := $(MESA)/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
VK_DRIVER_FILES ?= $(SOFTWARE_DRIVER)
STAND_INS := $(CURDIR)/$(VENV)/stand-ins
LOWEST := .venv-lowest
WINDOWS := $(CURDIR)/.venv-windows
# pip reads environment markers for the host, so the dependencies on Windows are named here.
# Later wheels of safetensors need a library that Wine 8 lacks.
WINDOWS_WHEELS := colorama distributed filelock hypothesis 'ml_dtypes!=0.7.0' msgspec numpy onnx onnxruntime onnxscript \
	pillow polygraphy psutil pytest pytest-xdist safetensors==0.4.3 scipy sympy tqdm
WINDOWS_TESTS ?= tests/apps tests/recorder tests/graph/test_save.py
WINE := WINEPREFIX=$(WINDOWS)/prefix WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b;winedbg.exe=d" wine

.PHONY: demo test lint test-webgpu test-tensorrt test-cuda test-lowest test-windows benchmark

demo: $(VENV)/installed
	$(BIN)/python -m autocast --onnx_path calib_samples/digits.onnx --calibration_data calib_samples/digits.npz

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not webgpu and not tensorrt and not cuda"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

test-webgpu: $(VENV)/installed-webgpu $(VK_DRIVER_FILES)
	VK_DRIVER_FILES=$(VK_DRIVER_FILES) ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 $(BIN)/pytest -q -m webgpu

test-tensorrt: $(VENV)/installed-tensorrt
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m tensorrt

# ONNX Runtime's real CUDA provider, on stubs of NVIDIA's libraries. It needs Linux on x86-64, gcc and binutils.
test-cuda: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.stand_ins $(STAND_INS)
	LD_LIBRARY_PATH=$(STAND_INS) $(BIN)/pytest -q -n auto --maxprocesses 4 -m cuda

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -q -n auto --maxprocesses 4 -m "not webgpu and not tensorrt and not cuda"

# Windows' Python and wheels under Wine. It needs Linux on x86-64, wine and micromamba.
test-windows: $(WINDOWS)/installed
	bash -o pipefail -c '$(WINE) $(WINDOWS)/python/python.exe -m pytest -q -n 2 $(WINDOWS_TESTS) </dev/null 2>&1 | cat'

benchmark: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/installed-webgpu: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --editable ".[webgpu]"
	touch $@

$(VENV)/installed-tensorrt: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --editable ".[tensorrt]"
	touch $@

# pip cannot choose the lowest versions, so uv installs them.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --requirement pyproject.toml \
		$(addprefix --extra=,audio cluster fuse images text)
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --editable . hypothesis psutil pytest pytest-xdist
	touch $@

$(SOFTWARE_DRIVER):
	micromamba create --yes --quiet --prefix $(MESA) --channel conda-forge "mesa-lavapipe>=26"

$(WINDOWS)/installed: | $(VENV)/installed
	micromamba create --yes --quiet --prefix $(WINDOWS)/python --platform win-64 --channel conda-forge python=3.11
	$(BIN)/python -m pip install --quiet --target $(WINDOWS)/python/Lib/site-packages \
		--platform win_amd64 --python-version 3.11 --only-binary :all: $(WINDOWS_WHEELS)
	echo 'Z:$(CURDIR)' > $(WINDOWS)/python/Lib/site-packages/autocast.pth
	$(WINE) winecfg -v win10 </dev/null >/dev/null 2>&1
	touch $@
