PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA := .venv-cuda
OLDEST := .venv-oldest
PEERS := .venv-peers
RAY := .venv-ray
# Some of the pinned releases have dropped Python 3.10.
PINS := $(if $(findstring 3.10.,$(shell $(PYTHON) --version)),,--constraint constraints.txt)
PIP := -m pip install --quiet $(PINS)
# Half of an install is compiling, which pip does on one core. Some packages hold files that are not meant to compile.
COMPILE := $(BIN)/python -m compileall -qq -j0 $(VENV)/lib 2>/dev/null || true
export MLFLOW_DISABLE_TELEMETRY ?= true
# Each sampler is a new interpreter. Without bytecode, which any installed package has, it compiles ours again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit test-jobs test-programs lint test-oldest test-itwinai test-schedulers test-long benchmark

demo: $(VENV)/.demo
	@$(BIN)/python examples/demo.py $(ARGS)

# Most tests wait on other processes, so more workers than cores pay off.
test: $(VENV)/.dev $(CUDA)/.installed
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

# No test here starts a process or a server, or sleeps.
test-unit: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto tests/unit $(ARGS)

test-long: $(VENV)/.dev $(CUDA)/.installed
	$(BIN)/pytest --numprocesses 3 -m long $(ARGS)

test-jobs: $(VENV)/.dev
	DRAWN_JOBS=1000 $(BIN)/pytest --numprocesses auto tests/unit/test_rules.py -k drawn_job $(ARGS)

test-programs: $(VENV)/.dev
	DRAWN_PROGRAMS=$${DRAWN_PROGRAMS:-300} $(BIN)/pytest --numprocesses auto tests/integration/test_drawn_programs.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest --numprocesses 3 tests/unit/test_loggers.py tests/unit/test_integrations.py \
		tests/integration/test_mlflow_clients.py tests/integration/test_loggers.py tests/integration/test_tracker.py \
		 tests/integration/test_lightning.py $(ARGS)

test-itwinai: $(PEERS)/.installed
	$(PEERS)/bin/pytest tests/compat/check_itwinai.py $(ARGS)

# Slurm needs root, and the Debian packages that .ci/run installs.
test-schedulers: $(RAY)/.installed
	$(RAY)/bin/pytest -m schedulers tests/integration/test_slurm.py tests/integration/test_ray.py $(ARGS)

benchmark: $(PEERS)/.installed
	$(PEERS)/bin/python -m benchmarks $(ARGS)

# torch goes first, so that nothing else picks another build of it.
$(VENV)/.demo: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) --no-compile torch==2.13.0
	$(BIN)/python $(PIP) --no-compile --editable '.[torch,report]'
	$(COMPILE)
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/python $(PIP) --no-compile --editable '.[dev]'
	$(COMPILE)
	touch $@

# The CUDA build of torch, for tests/simcuda and for real GPUs. It takes 6 GB. The pins but torch's own hold here too.
$(CUDA)/.torch:
	test -x $(CUDA)/bin/python || $(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/python -m pip install --quiet --no-compile torch==2.14.1
	touch $@

# After the other environment, since two installs of this package at once would share its egg-info.
$(CUDA)/.installed: $(CUDA)/.torch setup.cfg constraints.txt | $(VENV)/.dev
	grep --invert-match '^torch==' constraints.txt > $(CUDA)/constraints.txt
	$(CUDA)/bin/python $(subst constraints.txt,$(CUDA)/constraints.txt,$(PIP)) --no-compile --editable '.[torch,report,lightning,transformers]'
	$(subst $(VENV),$(CUDA),$(COMPILE))
	touch $@

$(OLDEST)/.installed: setup.cfg tests/compat/oldest.txt
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet torch==2.13.0
	$(OLDEST)/bin/python -m pip install --quiet --requirement tests/compat/oldest.txt --editable '.[torch,report,tensorboard,wandb]'
	touch $@

# Apart from the others, since amdsmi without ROCm breaks the import of Ray.
$(RAY)/.installed: setup.cfg constraints.txt
	test -x $(RAY)/bin/python || $(PYTHON) -m venv $(RAY)
	$(RAY)/bin/python $(PIP) torch==2.13.0
	$(RAY)/bin/python $(PIP) 'ray[train,tune]' hypothesis pytest pytest-timeout --editable '.[torch]'
	touch $@

# Zeus brings amdsmi, which without ROCm breaks the import of Ray, and so of itwinai.
# itwinai brings a torchvision that breaks its own import beside a CPU build of torch. Only its GAN needs it.
$(PEERS)/.installed: setup.cfg benchmarks/peers.txt
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet torch==2.13.0
	$(PEERS)/bin/python -m pip install --quiet --requirement benchmarks/peers.txt --editable '.[torch,report]'
	$(PEERS)/bin/python -m pip uninstall --quiet --yes amdsmi torchvision
	touch $@
