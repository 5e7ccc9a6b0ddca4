name: Test

on:
  push:
    branches: ["**"]
  # A tag is tested by the release.
  workflow_call:
  pull_request:
  # The plugin relies on private fields, which a release of Caddy may change.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache-dependency-path: "**/go.sum"
      - name: Test
        if: github.event_name != 'schedule'
        run: make test-all
      - name: Test on Caddy's latest release
        if: github.event_name == 'schedule'
        run: |
          latest=$(go list -m -f '{{.Version}}' github.com/caddyserver/caddy/v2@latest)
          make test-all CADDY_VERSION="$latest"
