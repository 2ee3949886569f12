PYTHON ?= python3
BIN := .venv/bin
DEMO ?= demo

.PHONY: install test test-fast test-slow lint docs demo

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pathembed needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@# On every core, where pip would use one. Some packages ship files that do not compile.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

# Two files at a time. A thread that spins while it waits would take the other file's core.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# The quick tests, which need no servers, browsers, hub models, simulations or training runs.
FAST := atlas formats cli/ quality/ remote/locations support/ tables/ tissue/ retrieval/queries retrieval/search \
	export/field_of_view export/repository/ serving/local \
	slides/discovery slides/images slides/planning slides/tiling slides/tissue \
	stats/folds stats/linear stats/metrics stats/retrieval_metrics stats/survival \
	store/cache store/collection store/maintenance store/exchange/exchange \
	training/comparison training/probe training/stain
FAST_FILES := $(foreach name,$(FAST),tests/$(dir $(name))test_$(or $(notdir $(name)),*).py)

test-fast: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile $(FAST_FILES)

test-slow: install
	$(BIN)/pytest -m 'slow and not isolated'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	PATH=$(BIN):$$PATH $(BIN)/zensical build --clean --strict

# SLIDES and DEMO reach the script through the environment, so no shell reads a folder's name.
export SLIDES DEMO
demo: install
	$(BIN)/python examples/demo.py "$$DEMO" $${SLIDES:+"$$SLIDES"}
