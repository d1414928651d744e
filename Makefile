PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := install --quiet --disable-pip-version-check
PIP := -m pip $(INSTALL)
# $(call environment,DIRECTORY,PACKAGES) makes a further environment. It borrows the main
# environment's pip, because installing pip takes longer than installing most of the packages.
environment = $(PYTHON) -m venv --without-pip $(1) \
	&& $(BIN)/python -m pip --python $(1)/bin/python $(INSTALL) $(2)
# Most of the suite waits on real timers, so it uses more processes than there are cores.
JOBS ?= 6
# The tests start thousands of processes. Where PYTHONDONTWRITEBYTECODE is set, each of them would
# otherwise compile the source again.
COMPILE := $(BIN)/python -m compileall -q config journal node tallynode wire tests/support

# The tests on a chain need a local chain, the Solidity compiler, and the library under the test
# token. All three come from npm. On a machine with no npm, those tests are skipped.
NPM_PREFIX := $(VENV)/programs/npm
NPM_PACKAGES := @foundry-rs/anvil@1.7.1 solc@0.8.37 @openzeppelin/contracts@5.7.0
TOKEN := $(VENV)/programs/token/TestUSD_sol_TestUSD.bin
CHAIN := $(if $(shell command -v npm),$(TOKEN))

# Net's own command line issues the credentials for the tests of organisations.
NET_CLI := $(VENV)/programs/net-mesh-cli

# One test sells the real model of docs/guide/model.md, from an environment of its own.
MODEL := $(VENV)/model/minilm/onnx/model_quantized.onnx

.PHONY: demo test test-tools lint sim crash fuzz bench clean

demo: $(VENV)/.product
	@$(BIN)/python docs/demo.py

# This installs everything that the tests need. The parts are independent, so `make -j` is safe.
test-tools: $(VENV)/.dev $(VENV)/net-0.37.0/.ready $(VENV)/net-0.45.1/.ready $(VENV)/a2a-0.3/.ready $(NET_CLI)/.ready $(CHAIN) $(MODEL)

test: test-tools
	@$(COMPILE)
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sim: $(VENV)/.dev
	$(BIN)/python -m tests.sim $(ARGS)

crash: $(VENV)/.dev
	$(BIN)/python -m tests.crash $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzz $(ARGS)

bench: $(VENV)/.dev $(VENV)/net-0.45.1/.ready
	@$(COMPILE)
	$(BIN)/python -m tests.bench $(ARGS)

clean:
	rm -rf $(VENV) .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.product
	$(BIN)/python $(PIP) --editable '.[dev]'
	@touch $@

# One environment for each release of Net that the interop tests run against.
$(VENV)/net-%/.ready: | $(VENV)/.product
	$(call environment,$(@D),--only-binary :all: net-mesh==$*)
	@touch $@

# The gateway is tested with the previous version of A2A's SDK too, which has the same package name.
OLD_A2A_SDK := a2a-sdk>=0.3.26,<0.4
$(VENV)/a2a-0.3/.ready: | $(VENV)/.product
	$(call environment,$(@D),--no-compile '$(OLD_A2A_SDK)')
	@touch $@

$(NET_CLI)/.ready: | $(VENV)/.product
	$(call environment,$(@D),--only-binary :all: net-mesh-cli==0.45.1)
	@touch $@

# If Hugging Face cannot be reached, that one test is skipped.
$(MODEL): | $(VENV)/.product
	$(call environment,$(VENV)/model,--no-compile onnxruntime 'tokenizers<1' huggingface_hub)
	-$(VENV)/model/bin/hf download --quiet Xenova/all-MiniLM-L6-v2 \
		tokenizer.json onnx/model_quantized.onnx --local-dir $(VENV)/model/minilm

$(NPM_PREFIX)/.ready: Makefile | $(VENV)/.product
	npm install --loglevel error --ignore-scripts --no-audit --no-fund --prefix $(@D) $(NPM_PACKAGES)
	@touch $@

$(TOKEN): tests/support/TestUSD.sol $(NPM_PREFIX)/.ready
	$(NPM_PREFIX)/node_modules/.bin/solcjs $< --bin --optimize --output-dir $(@D) \
		--base-path tests/support --include-path $(NPM_PREFIX)/node_modules
