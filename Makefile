# Each target sets up what it needs. The machine has to have Rust, Python and Node.

.PHONY: help demo test lint packages bench soak fuzz servers
.PHONY: rust-demo rust-test-build rust-test rust-lint rust-bench

# Tests and demos use Cargo's unoptimised profile. Packages and benchmarks use `release`.
PROFILE = dev
PACKAGE_DIRECTORY = $(if $(filter dev,$(PROFILE)),dist/dev,dist)
# napi always names the target. If every build does, they share their compiled dependencies.
export CARGO_BUILD_TARGET ?= $(shell rustc --print host-tuple)

SHELL = bash
TIMED = @TIMEFORMAT='$@ took %0R s'; time

help:
	@echo "make demo      build everything, and show each language being limited"
	@echo "make test      run every test; with -j3, the languages' suites run concurrently"
	@echo "make lint      run the linters and the type checkers"
	@echo "make packages  build the optimised wheel and npm package, in dist/"
	@echo "make bench     measure beside the peers; ROWS=\"R1 P1\" picks rows"
	@echo "make soak      churn keys for ten minutes in each language"
	@echo "make fuzz      fuzz each parser for a minute"
	@echo "make test-servers test-pythons test-nodes    the same tests on other versions"

include python/build.mk node/build.mk tests/servers.mk

SUITES = rust-test python-test node-test fleet-test

demo: rust-demo python-demo node-demo

test: $(SUITES) package-test

# Some tests have timeouts, so under -j no compiler runs beside them.
ifneq ($(filter test,$(MAKECMDGOALS)),)
$(SUITES): | rust-test-build python-build node-build $(filter lint demo,$(MAKECMDGOALS))
package-test: | $(SUITES)
endif

lint: rust-lint python-lint node-lint

packages:
	@$(MAKE) --no-print-directory PROFILE=release python-build node-build

bench: servers
	@mkdir -p dist
	@$(MAKE) --silent -j1 PROFILE=release rust-bench python-bench node-bench > dist/bench.jsonl
	@$(PYTHON) benches/chart.py < dist/bench.jsonl > dist/benchmarks.svg
	@$(PYTHON) benches/report.py < dist/bench.jsonl

soak: servers packages
	@cargo build --quiet --release -p paceline-bench --bin churn
	@PYTHONPATH=tests/python .venv/bin/python benches/soak/run.py $(or $(SECONDS),600)

fuzz: servers
	fuzz/run $(or $(SECONDS),60)

# The tests and benchmarks start their own copies of these, on free ports.
MISSING = $(strip $(foreach program,redis-server nginx nutcracker wrk,\
	$(if $(shell PATH="$$PATH:/usr/sbin" command -v $(program)),,$(program))))
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)

servers:
ifeq ($(shell uname),Darwin)
	$(if $(MISSING),brew install $(MISSING:-server=))
else
	$(if $(MISSING),@$(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $(MISSING) >&2)
endif

rust-demo:
	@cargo run --quiet -p paceline-demo

rust-test-build:
	$(TIMED) cargo test --quiet --locked --no-run

rust-test: servers rust-test-build
	$(TIMED) cargo test --locked --no-fail-fast -- --test-threads 6

rust-lint:
	cargo fmt --all --check
	$(TIMED) cargo clippy --quiet --locked --workspace --all-targets -- -D warnings
	$(TIMED) for feature in "" file shm redis policy tower reqwest metrics governor; do \
		cargo clippy --quiet --locked -p paceline --features "$$feature" -- -D warnings || exit; \
	done

rust-bench:
	@cargo run --quiet --release -p paceline-bench -- $(ROWS)
