name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # PyPI's torch for Linux brings gigabytes of CUDA
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Keep the two models that the tests download
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models
      - name: Check that the image has a browser, without which the dashboard's browser tests would skip
        run: command -v chromium || command -v google-chrome
      - run: make test
