"""Finds what the build made, and installs the wheel as a user would."""

import os
import subprocess
import sys
import venv

from servers import ROOT


def find_rust_example(name):
    target_directory = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
    return target_directory / os.environ.get("CARGO_BUILD_TARGET", "") / "debug/examples" / name


def install_wheel(directory):
    """Returns the interpreter of a new environment that holds the wheel and nothing else."""
    (wheel,) = ROOT.glob("dist/dev/paceline-*.whl")
    venv.create(directory / "env", symlinks=True)
    python = directory / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", wheel], check=True)
    return python
