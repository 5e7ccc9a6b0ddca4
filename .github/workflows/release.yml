name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  release:
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
    env:
      TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false # nothing that another run left gets into a release
      - name: Check the tag against the source and the changelog
        run: make --silent notes TAG="$TAG" > "$RUNNER_TEMP/notes.md"
      - name: Build
        run: make binaries image
      - name: Publish the image
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          make push IMAGE="ghcr.io/${GITHUB_REPOSITORY,,}:$TAG"
          printf '\nImage: %s\n' "$(cat dist/pushed)" >> "$RUNNER_TEMP/notes.md"
      - name: Publish the binaries
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$TAG" --verify-tag --notes-file "$RUNNER_TEMP/notes.md" dist/caddy-* dist/SHA256SUMS
