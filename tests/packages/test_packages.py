"""Each distribution of Paceline, installed in an empty directory, runs the README's examples."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv

import pytest

from servers import ROOT, run_redis_server

VERSION = json.loads((ROOT / "package.json").read_text())["version"]
GIT_URL = f"git+{ROOT.as_uri()}"
BUILDS = ROOT / "target/packages"
# These tests are about what a package holds, so their builds skip optimising and share one cache.
ENVIRONMENT = os.environ | {
    "CARGO_TARGET_DIR": str(BUILDS),
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "false",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
}
USE_PYTHON = """
import asyncio, paceline
insert({})
try:
    for posted in range(9):
        asyncio.run(post("alice", "hello"))
except paceline.RateLimited:
    print(posted)
"""
USE_EXPRESS = """
const server = app.get("/", (_, res) => res.end()).listen(0, "127.0.0.1", async () => {
  const { headers } = await fetch(`http://127.0.0.1:${server.address().port}`);
  console.log(headers.get("x-ratelimit-remaining"));
  server.close().closeAllConnections();
});
"""

pytestmark = pytest.mark.timeout(1800)


def run_command(directory, *command):
    command = [str(part) for part in command]
    return subprocess.check_output(command, cwd=directory, env=ENVIRONMENT, text=True).strip()


def read_readme_examples(language):
    blocks = re.findall(f"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert blocks
    return blocks


def find_wheel(_directory):
    (path,) = ROOT.glob(f"dist/dev/paceline-{VERSION}-*.whl")
    return path


def build_sdist(directory):
    run_command(ROOT, sys.executable, "-m", "maturin", "sdist", "--out", directory)
    return directory / f"paceline-{VERSION}.tar.gz"


def find_tarball(_directory):
    return ROOT / f"dist/dev/paceline-{VERSION}.tgz"


def build_npm_release(directory):
    """Packs a release, with this machine's addon substituted for every platform's."""
    checkout = directory / "checkout"
    run_command(directory, "git", "clone", "--quiet", ROOT, checkout)
    (checkout / "node_modules").symlink_to(ROOT / "node_modules")
    (addon,) = ROOT.glob("node/native/*.node")
    built = checkout / "artifacts/addon-x86_64-unknown-linux-gnu"
    shutil.copytree(addon.parent, built)
    run_command(checkout, "npx", "napi", "create-npm-dirs")
    for platform in (checkout / "npm").iterdir():
        shutil.copy(addon, built / f"paceline.{platform.name}.node")
    run_command(checkout, "node/pack-release")
    main = checkout / f"dist/paceline-{VERSION}.tgz"
    with tarfile.open(main) as packed:
        assert not [name for name in packed.getnames() if name.endswith(".node")]
    host_package = f"paceline-{addon.suffixes[0][1:]}"
    # Nothing is published, so npm is told where each platform's package is.
    manifest = json.loads((checkout / "package.json").read_text())
    packages = {
        name: str(main.with_name(f"{name}-{VERSION}.tgz"))
        for name in manifest["optionalDependencies"]
    }
    assert host_package in packages and len(packages) == len(manifest["napi"]["targets"])
    (directory / "package.json").write_text(json.dumps({"overrides": packages}))
    return main


def get_git_url(_directory):
    """This installs the last commit, not the working tree."""
    return GIT_URL


def package_crate(directory):
    run_command(
        ROOT, "cargo", "package", "--quiet", "--allow-dirty", "--no-verify", "-p", "paceline"
    )
    with tarfile.open(BUILDS / f"package/paceline-{VERSION}.crate") as crate:
        crate.extractall(directory, filter="data")
    assert (directory / f"paceline-{VERSION}/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    return ["--path", directory / f"paceline-{VERSION}"]


def get_git_crate_options(_directory):
    return ["--git", ROOT.as_uri(), "paceline"]


@pytest.mark.parametrize("source", [find_wheel, build_sdist, get_git_url])
def test_pip_install_runs_readme_examples(source, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run_command(tmp_path, *pip, "install", "--no-cache-dir", source(tmp_path))
    with run_redis_server() as server:
        script = "\n".join([*read_readme_examples("python"), USE_PYTHON])
        assert (
            run_command(tmp_path, python, "-c", script.replace("redis://localhost", server.url))
            == "5"
        )


@pytest.mark.parametrize("source", [find_tarball, build_npm_release, get_git_url])
def test_npm_install_runs_readme_examples(source, tmp_path):
    (tmp_path / "package.json").write_text("{}")
    run_command(
        tmp_path, "npm", "install", "--prefer-offline", "--no-audit", source(tmp_path), "express"
    )
    node = ["node", "--input-type=module", "--eval"]
    first, *others = read_readme_examples("js")
    assert run_command(tmp_path, *node, first + USE_EXPRESS) == "99"
    for example in others:
        run_command(tmp_path, *node, example.replace("file:///", f"{tmp_path.as_uri()}/"))


@pytest.mark.parametrize("source", [package_crate, get_git_crate_options])
def test_cargo_add_runs_readme_examples(source, tmp_path):
    run_command(tmp_path, "cargo", "new", "--quiet", "--vcs", "none", "app")
    run_command(tmp_path / "app", "cargo", "add", "--quiet", *source(tmp_path))
    for example in read_readme_examples("rust"):
        (tmp_path / "app/src/main.rs").write_text(example)
        run_command(tmp_path / "app", "cargo", "run", "--quiet", "--release")
    built = run_command(
        tmp_path / "app", "cargo", "tree", "--prefix", "none", "--format", "{lib}"
    ).split()
    assert "paceline" in built and not {"redis", "tokio", "rusqlite"} & set(built)
