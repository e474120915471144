PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
NEWEST ?= .venv-newest
TITAN ?= .venv-titan
DOCS ?= .venv-docs
OLDEST_TORCH ?= 2.13.0
NEWEST_PYTHON ?= python3.14
INSTALL = -m pip install --quiet --no-compile
PYTEST = -m pytest -n 2 --dist loadgroup
LIGHT = --ignore tests/heavy --ignore tests/torchtitan
ADAPTER_TESTS = tests/sources/huggingface tests/sources/litdata tests/sources/test_options.py tests/lightning \
	tests/sources/webdataset tests/accelerate tests/transformers tests/formats/test_golden.py tests/streams/test_bad_data.py tests/storage/test_remote.py \
	-k "not torchrun and not spawned and not misbehaves"
NEEDS = pyproject.toml $(wildcard requirements/*.txt)

# Packages are installed uncompiled, which is quicker. Only those that are imported are compiled, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-stacks test-torchtitan test-oldest test-newest lint docs soak bench

demo: $(VENV)/demo.installed
	$(VENV)/bin/python examples/crash_and_resume.py $(ARGS)

test: $(VENV)/test.installed
	$(VENV)/bin/python $(PYTEST) $(LIGHT) -m "not slow" $(ARGS)

test-slow: $(VENV)/test.installed
	$(VENV)/bin/python $(PYTEST) $(LIGHT) -m slow $(ARGS)

test-stacks: $(VENV)/stacks.installed
	$(VENV)/bin/python $(PYTEST) tests/heavy $(ARGS)

test-torchtitan: $(TITAN)/torchtitan.installed
	$(TITAN)/bin/python -m pytest tests/torchtitan $(ARGS)

test-oldest: $(OLDEST)/oldest-$(OLDEST_TORCH).installed
	$(OLDEST)/bin/python $(PYTEST) $(ADAPTER_TESTS) -m "not slow" $(ARGS)

test-newest: $(NEWEST)/newest.installed
	$(NEWEST)/bin/python $(PYTEST) $(LIGHT) $(ARGS)

lint: $(VENV)/test.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(DOCS)/docs.installed
	$(DOCS)/bin/python -m mkdocs $(or $(ARGS),build)

soak: $(VENV)/test.installed
	$(VENV)/bin/python -m tests.support.soak 1000

bench: $(VENV)/bench.installed
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/bin/python $(OLDEST)/bin/python $(TITAN)/bin/python $(DOCS)/bin/python:
	$(PYTHON) -m venv $(patsubst %/bin/python,%,$@)

$(VENV)/demo.installed: $(NEEDS) | $(VENV)/bin/python
	$(VENV)/bin/python $(INSTALL) -r requirements/demo.txt
	touch $@

$(VENV)/test.installed: $(NEEDS) | $(VENV)/bin/python
	$(VENV)/bin/python $(INSTALL) -r requirements/test.txt
	$(VENV)/bin/python $(INSTALL) --no-deps -r requirements/chunked.txt
	touch $@

$(VENV)/stacks.installed: $(VENV)/test.installed
	DS_ACCELERATOR=cpu $(VENV)/bin/python $(INSTALL) --no-deps -r requirements/stacks.txt
	touch $@

$(VENV)/bench.installed: $(VENV)/test.installed
	$(VENV)/bin/python $(INSTALL) -r requirements/bench.txt
	touch $@

$(OLDEST)/oldest-$(OLDEST_TORCH).installed: $(NEEDS) | $(OLDEST)/bin/python
	rm -f $(OLDEST)/*.installed
	$(OLDEST)/bin/python $(INSTALL) torch==$(OLDEST_TORCH) -r requirements/oldest.txt
	$(OLDEST)/bin/python $(INSTALL) --no-deps -r requirements/chunked-oldest.txt
	touch $@

$(TITAN)/torchtitan.installed: $(NEEDS) | $(TITAN)/bin/python
	$(TITAN)/bin/python $(INSTALL) -r requirements/torchtitan.txt
	touch $@

$(DOCS)/docs.installed: $(NEEDS) | $(DOCS)/bin/python
	$(DOCS)/bin/python $(INSTALL) -r requirements/docs.txt
	touch $@

$(NEWEST)/bin/python:
	$(NEWEST_PYTHON) -m venv $(NEWEST)

$(NEWEST)/newest.installed: $(NEEDS) | $(NEWEST)/bin/python
	$(NEWEST)/bin/python $(INSTALL) -r requirements/newest.txt
	$(NEWEST)/bin/python $(INSTALL) --no-deps -r requirements/chunked.txt
	touch $@
