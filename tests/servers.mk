# Runs the Rust suites against the oldest Redis that Paceline supports, a current one, and Valkey.
# It needs micromamba. SERVERS="valkey" picks among them.

SERVERS = redis-6 redis-8 valkey
SERVERS_DIR = $(CURDIR)/target/servers

package.redis-6 = redis-server=6.2.6
package.redis-8 = redis-server=8.8.0
package.valkey = valkey-server=9.1.0

.PHONY: test-servers
test-servers: $(SERVERS:%=test-server-%)

test-server-%: $(SERVERS_DIR)/%/bin/redis-server
	$< --version
	REDIS_SERVER="$<" cargo test --locked --no-fail-fast -p paceline --test suite --test faults

# Valkey's package has a redis-server too.
.PRECIOUS: $(SERVERS_DIR)/%/bin/redis-server
$(SERVERS_DIR)/%/bin/redis-server:
	micromamba create --quiet --yes --prefix "$(SERVERS_DIR)/$*" --override-channels -c conda-forge $(package.$*)
