name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest] # macos-latest is Apple silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
      - run: rustup override set 1.95
      - run: cargo fmt --all --check
      - run: cargo clippy --locked --all-targets -- -D warnings
      - run: cargo test --locked
      - run: cargo run --locked -- doctor

  features:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install -y libopenmpi-dev libclang-dev
      - run: rustup toolchain install 1.95 --profile minimal --component clippy && rustup override set 1.95
      - run: for feature in "" gpu gui hub mpi; do cargo clippy --locked --no-default-features --features "$feature" -- -D warnings; done
      - run: cargo package --locked -p tilegrad-native -p tilegrad

  release:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-22.04, name: linux-x86_64, binary: tilegrad } # an older glibc, so that it runs on more systems
          - { os: macos-latest, name: macos-arm64, binary: tilegrad }
          - { os: windows-latest, name: windows-x86_64, binary: tilegrad.exe, flags: -C target-feature=+crt-static }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup override set 1.95
      - run: cargo build --locked --release --bin tilegrad
        env:
          RUSTFLAGS: ${{ matrix.flags }}
      - run: |
          target/release/tilegrad train --model tiny --data tales --steps 5 --out target/run
          target/release/tilegrad generate --model target/run --max-tokens 8
      # An artifact keeps no permissions, and an archive does.
      - run: tar -czf tilegrad-${{ matrix.name }}.tar.gz README.md LICENSE-MIT LICENSE-APACHE -C target/release ${{ matrix.binary }}
      - uses: actions/upload-artifact@v4
        with:
          name: tilegrad-${{ matrix.name }}
          path: tilegrad-${{ matrix.name }}.tar.gz
          if-no-files-found: error
