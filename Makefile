PYTHON ?= python3
BIN := .venv/bin
# Extra arguments: make test ARGS="-k toast", make bench ARGS="oltp --rows 100000".
ARGS ?=
# Which of the peers' tests to run, by their marks.
PEERS ?= peers
# Tests and benchmarks start the command many times; an installed package has its bytecode too.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-heavy test-soak test-peers lint bench

demo: .venv/installed-base
	$(BIN)/tailrace demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -m "not heavy and not soak and not peers" -n 3 --dist worksteal $(ARGS)

test-heavy: .venv/installed-dev
	$(BIN)/pytest -m "heavy and not soak and not peers" -n 3 --dist worksteal $(ARGS)

test-soak: .venv/installed-dev
	$(BIN)/pytest -m soak $(ARGS)

test-peers: .venv/installed-dev
	$(BIN)/pytest -m "$(PEERS)" -n 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# pip, not python, marks a finished environment: a failed attempt leaves python behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	@# Debian ships the part of venv that installs pip as a package of its own.
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || [ "$$(id -u)" != 0 ] || \
		{ apt-get update -qq && apt-get install -y -qq python3-venv; }
	$(PYTHON) -m venv .venv

.venv/installed-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e ".[dev]"
	@touch $@ .venv/installed-base
