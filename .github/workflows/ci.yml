name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: macos-15, backend: metal, require-gpu: "1"}  # Apple Silicon
          - {os: ubuntu-24.04, backend: cpu, require-gpu: "0"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    env:
      BACKEND: ${{ matrix.backend }}
      # With 1, a test marked `metal` fails unless it runs on the GPU.
      EFFORT_REQUIRE_GPU: ${{ matrix.require-gpu }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: SmolLM2-135M-Instruct-${{ runner.os }}
      - run: python -m pip install '.[dev]'
      - id: doctor
        run: effort doctor
      - name: Tests
        if: ${{ !cancelled() && steps.doctor.outcome != 'skipped' }}
        run: pytest -n 2
      - name: Convert a real model and run it
        if: ${{ !cancelled() && steps.doctor.outcome != 'skipped' }}
        working-directory: ${{ runner.temp }}  # the installed package, not the checkout
        run: |
          python -m effort.convert --model HuggingFaceTB/SmolLM2-135M-Instruct --q8 \
            --backend "$BACKEND" --out buckets
          effort verify buckets
          effort generate --model buckets --prompt Hello --backend "$BACKEND"
