PYTHON ?= python3
BIN := .venv/bin
# The release that the tests run on. Users keep whichever torch their ComfyUI has.
TORCH ?= torch==2.13.0
# gpu-check installs nothing, so it takes the Python that is there.
GPU_PYTHON ?= $(if $(wildcard .venv/ready),$(BIN)/python,$(PYTHON))
QUICK := tests/core tests/magi2/test_transformers.py tests/pipelines/test_split.py tests/pipelines/test_bad_input.py
# The tests start a hundred workers, each of which would otherwise compile ComfyUI anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test release-check quick gpu-check lint demo programs

test: lint programs
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not release"

release-check: lint programs
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m release

quick: lint
	$(BIN)/pytest -q -m "not comfyui and not release" $(QUICK)

gpu-check:
	$(GPU_PYTHON) tests/gpu_check.py $(PARTS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd .venv/named && ../bin/mypy --config-file ../../pyproject.toml -p splitreel
	$(BIN)/lint-imports

demo: .venv/ready
	$(BIN)/splitreel demo

# The browser tests and the multihost tests skip, with the reason, where these are missing and cannot be installed.
programs:
	@if ! (command -v chromium && command -v ip) >/dev/null && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y chromium iproute2 >/dev/null; \
	fi

# mypy takes a package's name from its folder, so it gets a link with the import name.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	mkdir -p .venv/named && ln -sfn ../.. .venv/named/splitreel
	touch $@
