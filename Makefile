# docs/testing.md says what each target checks and needs.

GO       ?= go
SEEDS    ?= 10000
FUZZTIME ?= 30s
CHARTS   ?= docs/img
# What vet and lint check. test/envtest is left out: compiling Kubernetes's clients takes minutes.
MODULES  ?= . test packaging/tools
# More flags for `go test`, such as ARGS='-v -seed 7'.
ARGS     ?=

# The targets that run real processes test bin/plinth, or the etcd-compatible binary that PLINTH_BIN names.
SERVER := $(abspath $(or $(PLINTH_BIN),bin/plinth))
BUILT  := $(if $(PLINTH_BIN),,build)
PEERS  := test/scripts/peers
E2E    := PLINTH_BIN=$(SERVER) $(GO) test -C test -count=1 -timeout=30m

.PHONY: build test lint vet race soak planted fuzz cluster compare failover kube kubeadm migration apiserver patroni npm hardship outages backup repair bench growth large envtest robustness alerts dist image

build:
	CGO_ENABLED=0 $(GO) build -o bin/plinth ./cmd/plinth

test:
	$(GO) test -tags audit ./... $(ARGS)

race:
	$(GO) test -race -vet=off -tags audit ./... $(ARGS)

vet:
	for module in $(MODULES); do $(GO) vet -C $$module ./... || exit; done

# A cache that checkouts share would replay one's findings in another, where their nolint comments are not found.
lint: export GOLANGCI_LINT_CACHE ?= $(CURDIR)/bin/lint-cache
lint:
	lint=$$($(PEERS) golangci-lint)/golangci-lint && for module in $(MODULES); do (cd $$module && "$$lint" run) || exit; done

soak:
	$(GO) test -tags audit ./internal/sim -timeout=0 -run TestSeeds -seeds $(SEEDS) $(ARGS)

planted:
	$(GO) test ./internal/sim -count=1 -timeout=0 -v -run TestPlantsAreCaught -planted $(ARGS)

fuzz:
	test/scripts/fuzz $(FUZZTIME)

cluster: $(BUILT)
	@test/scripts/cluster $(SERVER)

compare kube migration hardship outages backup repair: $(BUILT)
	$(E2E) ./$@ $(ARGS)

failover: $(BUILT)
	$(E2E) ./checked ./failover $(ARGS)

# The summary goes through a file, so that it comes after go test's own last line.
kubeadm:
	@summary=$$(mktemp); $(GO) test -C test ./kubeadm -count=1 -timeout=3h -v -summary=$$summary $(ARGS); \
	status=$$?; cat $$summary; rm $$summary; exit $$status

apiserver patroni npm: $(BUILT)
	test/suites/$@ $(SERVER) $(ARGS)

bench: $(BUILT)
	$(E2E) ./bench -timeout=2h -bench='Throughput|Scale|Stall|Neighbour|OwnWork|Repair' -benchtime=1x -charts=$(abspath $(CHARTS)) $(ARGS)

growth: $(BUILT)
	$(E2E) ./bench -timeout=2h -bench=Growth -benchtime=1x $(ARGS)

large: $(BUILT)
	$(E2E) ./bench -timeout=4h -bench=Large -benchtime=1x $(ARGS)

envtest: $(BUILT)
	PLINTH_BIN=$(SERVER) $(GO) test -C test/envtest -count=1 -timeout=30m -v $(ARGS)

robustness: $(BUILT)
	PLINTH_BIN=$(SERVER) $(GO) test -C test/robustness -count=1 -timeout=2h -v $(ARGS)

alerts:
	promtool check rules packaging/prometheus/alerts.yaml
	promtool test rules packaging/prometheus/alerts_test.yaml

# docs/install.md lists their settings.
dist image:
	packaging/release $@
