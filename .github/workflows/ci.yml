name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # The licences of the weights and photos keep them out of the repository. CONTRIBUTING.md lists them.
      - name: Fetch the test data
        env:
          ARCHIVE: ${{ secrets.TEST_DATA_URL }}
        run: |
          mkdir "$RUNNER_TEMP/data"
          curl --fail --silent --show-error --location "${ARCHIVE:?set the secret TEST_DATA_URL}" | tar -xz -C "$RUNNER_TEMP/data"
      - run: DETBAKE_TEST_DATA="$RUNNER_TEMP/data" .ci/run
