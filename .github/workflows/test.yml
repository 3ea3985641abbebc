name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the upgrade tests take the release from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: runs
          path: runs/
          if-no-files-found: ignore
