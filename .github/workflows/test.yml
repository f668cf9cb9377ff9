name: Test and benchmark

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }} on ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        target: [test, bench]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    container:
      # The base of Raspberry Pi OS, whose package names the Makefile uses.
      image: debian:12
      # Some tests make network namespaces, and some check that no process is left unreaped.
      options: --privileged --init
    defaults:
      run:
        shell: bash # With pipefail, so that tee hides no failure.
    steps:
      - name: Install git and make
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates git make
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make ${{ matrix.target }} | tee "$RUNNER_TEMP/printed.txt"
      - name: Put the timings on the run's page
        if: matrix.target == 'bench'
        run: |
          { echo '```'; lscpu; cat "$RUNNER_TEMP/printed.txt"; echo '```'; } >>"$GITHUB_STEP_SUMMARY"
