name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        run: python -m pip install --editable ".[dev]"
      - name: Lint
        if: matrix.os == 'ubuntu-latest'
        run: ruff check . && ruff format --check . && mypy && lint-imports
      - name: Test
        run: python -m pytest -q -n auto --dist loadfile --no-loadscope-reorder
        env:
          OMP_NUM_THREADS: "1"
          PYTHONUTF8: "1"
