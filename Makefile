MODULE := github.com/certmount/caddy-certmount
XCADDY := github.com/caddyserver/xcaddy/cmd/xcaddy@v0.4.5
CRANE := go run github.com/google/go-containerregistry/cmd/crane@v0.22.1
GOLANGCI_LINT := go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

FUZZ_TIME ?= 5m
SOAK_TIME ?= 10m
SEED ?= 1
BENCH ?= .
ARCHES ?= amd64 arm64
CA_BUNDLE ?= /etc/ssl/certs/ca-certificates.crt

# Every Caddy is built by these arguments, so all share one build cache.
BUILD = build $(shell go list -m -f '{{.Version}}' github.com/caddyserver/caddy/v2) --with $(MODULE)@v0.0.0=.
# A folder's time changes when a file in it is deleted.
SOURCES := Makefile go.mod caddytest/go.mod $(wildcard *.go) $(shell find internal)
BINARIES := $(ARCHES:%=dist/caddy-linux-%)
VERSION := $(shell sed -n 's/^const Version = "\(.*\)"/\1/p' internal/release/release.go)

.DEFAULT_GOAL := build
.DELETE_ON_ERROR:
.PHONY: help build binaries notes image push demo test-unit test test-all cover chaos interop lint alerts fuzz soak bench e2e

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build ./caddy with xcaddy
	go run $(XCADDY) $(BUILD)

# With -exec, the target is Caddy's alone, and xcaddy is built for this machine.
dist/caddy-linux-%: $(SOURCES)
	go run -exec 'env CGO_ENABLED=0 GOOS=linux GOARCH=$*' $(XCADDY) $(BUILD) --output $@
	touch $@

binaries: $(BINARIES) ## Build Linux binaries for ARCHES, with checksums, in dist/
	cd dist && sha256sum $(^F) > SHA256SUMS

image: $(BINARIES) ## Build an OCI image of those binaries in dist/image
	rm -rf dist/image
	go run ./caddytest/cmd/image -cas '$(CA_BUNDLE)' -version $(VERSION) -out dist/image $^

push: image ## Push that image to the name in IMAGE
	$(CRANE) push --image-refs dist/pushed dist/image '$(or $(IMAGE),$(error IMAGE must name the image in a registry))'

notes: ## Print this release's part of the changelog; fails if TAG is not its version
	@test '$(or $(TAG),$(VERSION))' = $(VERSION) || { echo 'the source is $(VERSION), not $(TAG)' >&2; exit 1; }
	@awk '/^## / { on = $$2 == "$(VERSION:v%=%)"; found += on; next } on; END { exit !found }' CHANGELOG.md

demo: build ## Rotate and break a certificate under live traffic
	go run ./examples/demo ./caddy

test-unit: ## Run the unit tests, which build no Caddy and take seconds
	go test ./internal/...

# Go's test cache cannot see the Caddy that caddytest builds, hence -count.
ifndef CADDY_VERSION
test: ## Run all but the heavy tests, in a few minutes; CADDY_VERSION picks another release
	go test -short ./...
	cd caddytest && go test -short -count 1 -parallel 8 ./...

test-all: ## Run all tests, with the race detector; CADDY_VERSION picks another release
	go test -race ./...
	cd caddytest && go test -race -count 1 -parallel 4 -timeout 60m ./...
else
# Another release is tried in a copy, where it alone decides the versions of
# what it shares with the plugin. The benchmarks' certwatcher is left out, since
# controller-runtime needs a newer cel-go than older releases compile with.
test test-all:
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && \
	tar -c --exclude=./.git --exclude=./caddy --exclude=./dist --exclude=./caddytest/cmd/certwatcher . | tar -x -C "$$copy" && cd "$$copy" && \
	for dir in . caddytest; do ( \
		export GOWORK=off && cd $$dir && \
		sed '/\/\/ indirect/d; /caddyserver\//d; /quic-go/d; /controller-runtime/d' go.mod > go.mod.new && mv go.mod.new go.mod && \
		go mod edit -require=github.com/caddyserver/caddy/v2@$(CADDY_VERSION) && go mod tidy \
	) || exit; done && \
	go work use && \
	test "$$(go list -m -f '{{.Version}}' github.com/caddyserver/caddy/v2)" = $(CADDY_VERSION) && \
	MAKEFLAGS= CADDY_VERSION= $(MAKE) $@
endif

PRODUCT = $(shell go list ./... | grep -v -e /examples/ -e /internal/test | paste -sd ,)

cover: ## Measure what the unit and process tests together cover; the report is dist/cover.html
	rm -rf dist/cover && mkdir -p -m 777 dist/cover
	go test -count 1 -coverpkg '$(PRODUCT)' ./... -args -test.gocoverdir='$(CURDIR)/dist/cover' > /dev/null
	cd caddytest && go test -count 1 -parallel 6 -timeout 30m . -cover-dir '$(CURDIR)/dist/cover' -cover-packages '$(PRODUCT)'
	go tool covdata textfmt -i dist/cover -pkg '$(PRODUCT)' -o dist/cover.out
	go tool cover -html dist/cover.out -o dist/cover.html
	go tool covdata percent -i dist/cover -pkg '$(PRODUCT)'
	go tool cover -func dist/cover.out | tail -n 1

chaos: ## Run the test of reloads, stops and failing storage for SOAK_TIME, from SEED
	cd caddytest && go test -race -v -timeout 0 -run '^TestChaos$$' . -chaos $(SOAK_TIME) -seed $(SEED)

interop: ## Drive certbot, lego, easy-rsa, keytool, Chromium, Prometheus and caddy-l4 against Caddy
	cd caddytest && go test -tags interop -count 1 -timeout 40m ./interop

lint: ## Run go vet and golangci-lint
	go vet ./...
	cd caddytest && go vet -tags e2e,interop ./...
	GOOS=windows go vet ./internal/disk/snapshot ./internal/disk/watch
	$(GOLANGCI_LINT) run
	cd caddytest && $(GOLANGCI_LINT) run

alerts: ## Test the alert rules; needs promtool
	promtool test rules examples/alerts_test.yml

fuzz: ## Fuzz each target for FUZZ_TIME
	for package in ./internal/pki/certfile ./internal/pki/trust; do \
		for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz'); do \
			go test -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZ_TIME) -fuzzminimizetime 1s $$package || exit; \
		done; \
	done

soak: ## Run the soak test for SOAK_TIME, from SEED
	cd caddytest && go test -race -v -timeout 0 -run '^TestSoak$$' . -soak $(SOAK_TIME) -seed $(SEED)

bench: ## Run the benchmarks that match BENCH
	cd caddytest && go test -timeout 2h -run '^$$' -bench '$(BENCH)' -benchtime 1x .

# The pods name a pushed image by its digest, since a node may have an older one under the tag.
e2e: $(if $(IMPORT),image,push) ## Run the image on the cluster in KUBECONFIG, through IMAGE or IMPORT
	$(if $(IMPORT),tar -c -C dist/image . | $(IMPORT))
	cd caddytest && IMAGE=$(if $(IMPORT),caddy-certmount,$$(cat ../dist/pushed)) COMPONENT='$(abspath $(COMPONENT))' go test -tags e2e -count 1 -v -timeout 30m ./e2e
