name: CI

on: [push, pull_request]

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.14
            3.15
      - run: bash .ci/run

  instrumented:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install ".[test]"
      - run: bash .ci/portability sanitizers emulated

  test:
    strategy:
      fail-fast: false
      matrix:
        os: &systems [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        python: ["3.15", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: pip install ".[test]" uv
      - run: python -m fastlstm
      - run: uv pip install --system torch expecttest
      - run: pytest

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: *systems
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install "cibuildwheel>=4.4"
      - run: python -m cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
