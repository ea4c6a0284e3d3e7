name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: Linux, runner: ubuntu-24.04, container: "debian:12", python: "3.11 and 3.14" }
          - { system: macOS, runner: macos-15, container: "", python: "3.11" }
          - { system: macOS, runner: macos-15, container: "", python: "3.14" }
          - { system: Windows, runner: windows-2025, container: "", python: "3.11" }
          - { system: Windows, runner: windows-2025, container: "", python: "3.14" }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5

      - name: The oldest Python, which is Debian's
        if: matrix.system == 'Linux'
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends python3 ca-certificates

      # .ci/run takes the newest Python from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.system == 'Linux'
        with:
          init-shell: none

      - name: Every check
        if: matrix.system == 'Linux'
        run: .ci/run

      - uses: actions/setup-python@v6
        if: matrix.system != 'Linux'
        with:
          python-version: ${{ matrix.python }}

      # Tests that need qemu-user, Wine or a GPU's driver skip here, and say so.
      - name: Types and tests
        if: matrix.system != 'Linux'
        run: |
          python -m pip install --editable ".[test]"
          python -m mypy
          python -m pytest -n auto
