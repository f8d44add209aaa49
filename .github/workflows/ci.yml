name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: macos-15, require-gpu: "1"}  # Apple Silicon
          - {os: ubuntu-24.04, require-gpu: "0"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      # With 1, a test marked `metal` fails unless it runs on the GPU.
      EFFORT_REQUIRE_GPU: ${{ matrix.require-gpu }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2  # .ci/run installs llama.cpp with it
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: checks-models-${{ runner.os }}
      - name: ruff, mypy, import-linter and the tests, with llama.cpp
        run: .ci/run

  neon:
    strategy:
      matrix:
        system: [linux, apple]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: sudo apt-get update
      - name: The CPU's products as ARM code, under emulation
        run: scripts/test_on_arm.sh "$RUNNER_TEMP/arm" ${{ matrix.system }}

  # A job of its own, so that the report is made on a quiet machine and kept when a test fails.
  installed:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: macos-15, backend: metal}
          - {os: ubuntu-24.04, backend: cpu}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      BACKEND: ${{ matrix.backend }}
    defaults:
      run:
        shell: bash  # by name it has pipefail, so `tee` hides no failure
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: SmolLM2-135M-Instruct-${{ runner.os }}
      - id: install
        run: python -m pip install .
      - name: effort doctor
        working-directory: ${{ runner.temp }}  # the installed package, not the checkout
        run: effort doctor 2>&1 | tee doctor.txt
      - name: Convert a real model to Planes and Q8, and run each
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        working-directory: ${{ runner.temp }}
        run: |
          for format in planes q8; do
            python -m effort.convert --model HuggingFaceTB/SmolLM2-135M-Instruct "--$format" \
              --backend "$BACKEND" --out "$format"
            effort verify "$format"
            for effort in 1 0.5; do
              echo "$format at effort $effort"
              effort generate --model "$format" --effort "$effort" --backend "$BACKEND" \
                --prompt "Say in a few sentences why the sky is blue."
            done
          done 2>&1 | tee generate.txt
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: doctor-${{ matrix.os }}
          path: |
            ${{ runner.temp }}/doctor.txt
            ${{ runner.temp }}/generate.txt
