name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  HF_HUB_DISABLE_TELEMETRY: 1
  ORT_DISABLE_TELEMETRY: 1

jobs:
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --no-install-recommends pocl-opencl-icd
      - run: make test test-slow lint
        env:
          STOLON_REQUIRE_OPENCL: 1

  platform:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install ".[stages,bench]" hypothesis psutil pytest pytest-xdist
      - run: >-
          python -m pytest -n auto -m "not slow"
          tests/frontend/operators tests/codegen tests/cache tests/loading tests/memory tests/runtime tests/api tests/system
