name: CI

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
  test:
    runs-on: ubuntu-24.04 # its python3 is 3.12, and it has Chromium
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the 8 GB of packages
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
