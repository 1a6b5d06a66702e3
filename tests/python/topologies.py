"""Redis deployments other than plain TCP. Each takes a temporary directory and yields a URL."""

import contextlib
import subprocess
import tempfile

import redis

from servers import find_free_port, run_redis_server, wait_until


@contextlib.contextmanager
def run_unix_socket_server(_directory):
    # pytest's directories can exceed the maximum length of a socket path.
    with (
        tempfile.TemporaryDirectory() as directory,
        run_redis_server(None, "--unixsocket", f"{directory}/socket"),
    ):
        yield f"redis+unix://{directory}/socket"


@contextlib.contextmanager
def run_tls_server(directory):
    """One self-signed certificate serves as the server's, the client's and the CA's."""
    cert, key, port = directory / "cert.pem", directory / "key.pem", find_free_port()
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    for extension in ("subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"):
        request += ["-addext", extension]
    # The system's configuration sets CA:TRUE, which rustls rejects in a server certificate.
    (config := directory / "openssl.cnf").write_text("[req]\ndistinguished_name = req\n")
    subprocess.run([*request, "-config", config, "-out", cert, "-keyout", key], check=True)
    files = ["--tls-ca-cert-file", cert, "--tls-cert-file", cert, "--tls-key-file", key]
    with run_redis_server(None, "--tls-port", port, *files):
        yield f"rediss://127.0.0.1:{port}?ca_file={cert}&cert_file={cert}&key_file={key}"


@contextlib.contextmanager
def run_cluster(directory):
    options = ["--cluster-enabled", "yes", "--cluster-port", find_free_port(), "--dir", directory]
    with run_redis_server(None, *options) as node, redis.Redis.from_url(node.url) as client:
        client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        wait_until(lambda: b"cluster_state:ok" in client.execute_command("CLUSTER", "INFO"))
        yield node.url.replace("redis:", "redis+cluster:")


@contextlib.contextmanager
def run_sentinel(directory):
    port, config = find_free_port(), directory / "sentinel.conf"
    config.write_text(f"sentinel monitor main 127.0.0.1 {port} 1\n")
    with run_redis_server(port), run_redis_server(None, config, "--sentinel") as sentinel:
        yield sentinel.url.replace("redis:", "redis+sentinel:") + "/main"


ALL = [run_unix_socket_server, run_tls_server, run_cluster, run_sentinel]
