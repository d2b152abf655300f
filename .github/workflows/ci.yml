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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # The licences of the weights and images keep them out of the repository. CONTRIBUTING.md lists them.
      # Pull requests from forks and from Dependabot get no secrets, so the tests that need the data skip there.
      - name: Fetch the test data
        if: ${{ !github.event.pull_request.head.repo.fork && github.actor != 'dependabot[bot]' }}
        env:
          ARCHIVE: ${{ secrets.TEST_DATA_URL }}
        shell: bash
        run: |
          mkdir "$RUNNER_TEMP/data"
          curl --fail --silent --show-error --location "${ARCHIVE:?set the secret TEST_DATA_URL}" | tar -xz -C "$RUNNER_TEMP/data"
          echo "DETBAKE_TEST_DATA=$RUNNER_TEMP/data" >> "$GITHUB_ENV"
      - run: .ci/run
