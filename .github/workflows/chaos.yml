name: chaos

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  chaos:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the upgrade tests take the release from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Remove the committed reports, so that only this run's are published
        run: rm -rf results
      - run: make chaos
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports
          path: |
            results/
            runs/
      - if: always()
        name: Show the reports in the job summary
        run: cat results/*.md >> "$GITHUB_STEP_SUMMARY"
