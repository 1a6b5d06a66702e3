# Builds every package of a release, and leaves them as the run's artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  native:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04, libc: manylinux_2_28, glibc: ".2.28", cross: --cross-compile }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm, libc: manylinux_2_28, glibc: ".2.28", cross: --cross-compile }
          - { target: x86_64-unknown-linux-musl, runner: ubuntu-24.04, libc: musllinux_1_2, cross: --cross-compile }
          - { target: aarch64-unknown-linux-musl, runner: ubuntu-24.04, libc: musllinux_1_2, cross: --cross-compile }
          - { target: x86_64-apple-darwin, runner: macos-15-intel }
          - { target: aarch64-apple-darwin, runner: macos-15 }
          - { target: x86_64-pc-windows-msvc, runner: windows-2025 }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - uses: actions/setup-node@v6
        with:
          node-version: 22
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target ${{ matrix.target }}
      - if: matrix.cross == '--cross-compile'
        run: pip install cargo-zigbuild==0.25.1 ziglang==0.17.1

      # The addon comes first, because the wheel's container leaves files that this user cannot change.
      - run: npm ci --ignore-scripts
      - run: npm run build:native -- --release --target ${{ matrix.target }}${{ matrix.glibc }} ${{ matrix.cross }}
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: ${{ env.RUSTUP_TOOLCHAIN }}
          target: ${{ matrix.target }}
          manylinux: ${{ matrix.libc }}
          args: --release --locked --target-dir target/wheel --out dist

      - name: Load both packages
        if: matrix.libc != 'musllinux_1_2'
        run: |
          pip install --no-index --find-links dist paceline
          python examples/python/demo.py
          npm run build:js
          node examples/node/demo.mjs

      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.target }}
          path: dist/*.whl
      - uses: actions/upload-artifact@v6
        with:
          name: addon-${{ matrix.target }}
          path: node/native

  npm:
    needs: native
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-node@v6
        with:
          node-version: 22
      - uses: actions/download-artifact@v7
        with:
          pattern: addon-*
          path: artifacts
      - run: npm ci --ignore-scripts
      - run: node/pack-release
      - uses: actions/upload-artifact@v6
        with:
          name: npm
          path: dist/*.tgz

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo package --locked -p paceline
      - run: pipx run maturin sdist --out target/package
      - uses: actions/upload-artifact@v6
        with:
          name: source
          path: |
            target/package/*.crate
            target/package/*.tar.gz
