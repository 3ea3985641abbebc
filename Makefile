PYTHON ?= python3
BIN := .venv/bin
ACTIONLINT := .tools/actionlint/bin/actionlint
export PATH := $(CURDIR)/$(BIN):$(PATH):/usr/sbin

# PostgreSQL refuses to run as root. A user namespace hides root and keeps access to its files.
ifeq ($(shell id -u),0)
UNPRIVILEGED := unshare --map-user=nobody --map-group=nogroup
endif
PYTEST := $(UNPRIVILEGED) $(BIN)/pytest

.PHONY: demo test chaos lint programs image
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/lab experiment partition-leader

# The tests that start no server run while the image is built.
test: lint programs
	$(MAKE) image & building=$$!; $(PYTEST) tests/unit tests/simulation; tests=$$?; \
		wait $$building && exit $$tests
	$(PYTEST) -m "not slow" --durations=15 tests/process tests/docker

# The report is written even when a test fails, since that is when it is read.
chaos: lint programs image
	$(PYTEST); tests=$$?; $(BIN)/lab report && exit $$tests

lint: .venv/installed-for-tests $(ACTIONLINT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(ACTIONLINT) .github/workflows/*.yml

programs:
	.ci/install-programs

# Without Docker, pytest says what it leaves out.
image: .venv/installed-for-tests
	if $(BIN)/python -c 'import lab.engine; lab.engine.connect()' 2>/dev/null; then $(BIN)/lab build; fi

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/installed

$(ACTIONLINT): | .venv/installed-for-tests
	$(BIN)/python .ci/install_actionlint.py .tools/actionlint
