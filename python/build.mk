PYTHON ?= python3
# Compressing an unoptimised wheel takes longer than linking it.
PYTHON_BUILD_FLAGS = --profile $(PROFILE) $(if $(filter dev,$(PROFILE)),--strip --compression-method stored)
WHEEL = $(PACKAGE_DIRECTORY)/paceline-*.whl

.PHONY: python-build python-test test-pythons fleet-test package-test python-lint python-demo python-bench

.venv/bin/pip:
	@$(PYTHON) -m venv .venv

.venv/%.installed: python/requirements/%.txt | .venv/bin/pip
	@.venv/bin/pip install --quiet --disable-pip-version-check -r $< >&2
	@touch $@

# Leaves the wheel in the package directory, and installs it in .venv.
python-build: .venv/build.installed
	@rm -f $(WHEEL)
	$(TIMED) .venv/bin/maturin build --quiet $(PYTHON_BUILD_FLAGS) --interpreter .venv/bin/python --out $(PACKAGE_DIRECTORY) >&2
	@.venv/bin/pip install --quiet --disable-pip-version-check --force-reinstall --no-deps $(WHEEL) >&2

python-test: servers python-build .venv/test.installed
	$(TIMED) .venv/bin/pytest -q tests/python tests/structure

# The one wheel, and the same tests, on each of these interpreters.
PYTHONS = python3.10 python3.11 python3.12 python3.13 python3.14

test-pythons: servers python-build
	for python in $(PYTHONS); do \
		$$python -m venv --clear target/python && \
		target/python/bin/pip install --quiet -r python/requirements/test.txt $(WHEEL) && \
		target/python/bin/pytest -q tests/python || exit; \
	done

# Rust, Python and Node on one store.
fleet-test: servers rust-test-build python-build node-build .venv/test.installed
	$(TIMED) .venv/bin/pytest -q tests/fleet

# Each way to install, and the released version beside this one. These compile from source.
package-test: servers python-build node-build .venv/test.installed
	$(TIMED) .venv/bin/pytest -q tests/packages tests/compatibility

python-lint: .venv/test.installed .venv/lint.installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

python-demo: python-build
	@.venv/bin/python examples/python/demo.py

python-bench: python-build .venv/test.installed .venv/bench.installed
	@.venv/bin/python benches/python/run.py $(ROWS)
