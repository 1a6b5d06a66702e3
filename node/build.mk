NODE_BUILD_FLAGS = $(if $(filter dev,$(PROFILE)),,--release)

NODE_VERSIONS ?= 22.22.3 24.16.0
NODE_TOOLS = tests/node/tools/node_modules/.package-lock.json

.PHONY: test-nodes node-build node-test node-lint node-demo node-bench

node_modules/.package-lock.json: package-lock.json
	@npm ci --ignore-scripts >&2

$(NODE_TOOLS): tests/node/tools/package-lock.json
	@npm ci --ignore-scripts --prefix tests/node/tools >&2

# Leaves the npm package in the package directory.
node-build: node_modules/.package-lock.json
	$(TIMED) npm run --silent build:native -- $(NODE_BUILD_FLAGS) >&2
	@# napi's --strip sets RUSTFLAGS, which would recompile every dependency.
	@strip -S node/native/*.node
	@rm -rf node/dist $(PACKAGE_DIRECTORY)/paceline-*.tgz
	@npm run --silent build:js >&2
	@mkdir -p $(PACKAGE_DIRECTORY)
	@npm pack --silent --ignore-scripts --pack-destination $(PACKAGE_DIRECTORY) >&2

node-test: servers node-build $(NODE_TOOLS)
	$(TIMED) node --test --test-reporter=spec tests/node/*.test.mjs

# The same addon on other versions of Node. It needs micromamba.
test-nodes: servers node-build $(NODE_TOOLS)
	for version in $(NODE_VERSIONS); do \
		prefix="$(CURDIR)/target/nodes/$$version"; \
		test -d "$$prefix" || micromamba create --quiet --yes --prefix "$$prefix" \
			--override-channels -c conda-forge nodejs=$$version || exit; \
		PATH="$$prefix/bin:$$PATH" node --test --test-reporter=spec tests/node/*.test.mjs || exit; \
	done

# The build runs tsc in strict mode.
node-lint: node-build
	npx biome ci --error-on-warnings

node-demo: node-build
	@node examples/node/demo.mjs

node-bench: node-build
	@node benches/node/run.mjs $(ROWS)
