# The system's Python, because an ordinary user and root can both run it.
PYTHON ?= /usr/bin/python3
BIN := .venv/bin
VENV := .venv
PACKAGES := busybox-static ca-certificates catatonit e2fsprogs erofs-utils fuse3 gcc git libc6-dev \
	libfuse3-dev libseccomp2 mmdebstrap nats-server pkg-config python3-dev python3-venv \
	qemu-utils $(if $(filter x86_64,$(shell uname -m)),qemu-system-x86)
# For tests and benchmarks alone. A Docker engine that is already installed is never replaced.
BASELINES := bubblewrap chromium curl docker-registry g++ iproute2 nftables openssl slirp4netns systemd \
	$(if $(shell command -v node),,nodejs) $(if $(shell command -v npm),,npm) $(if $(filter x86_64,$(shell uname -m)),mtools syslinux syslinux-common) \
	$(if $(wildcard /usr/sbin/dockerd /usr/bin/dockerd),,docker.io)

# Tests and benchmarks kill services and read cgroups, so they run as root, and write nothing to the tree.
ifneq ($(shell id -u),0)
AS_ROOT := sudo --preserve-env=CI,DSEC_TEST_DATA PYTHONDONTWRITEBYTECODE=1 \
	PYTEST_ADDOPTS="-p no:cacheprovider" HYPOTHESIS_STORAGE_DIRECTORY=/root/.cache/hypothesis
endif

# The extras are not compiled ahead, so without this each process would compile them again.
unexport PYTHONDONTWRITEBYTECODE

GIVE_BACK := [ -z "$$SUDO_UID" ] || chown -R --from=0 --reference=. .venv schemas sdk services

.PHONY: help setup packages baselines nats demo test bench lint lock

help:
	@echo "make setup   install system packages, and .venv from requirements.lock"
	@echo "make nats    get a nats-server that is fit for several servers (VENV=/opt/dsec)"
	@echo "make demo    test right and wrong patches to a real project in hundreds of sandboxes"
	@echo "make test    run the tests          (ARGS='tests/cli -x -n 0')"
	@echo "make bench   run the benchmarks     (ARGS='--quick')"
	@echo "make lint    run ruff, mypy and import-linter"
	@echo "make lock    regenerate requirements.lock (ARGS='--upgrade')"

setup: .venv/installed

packages:
	@bash scripts/apt-install $(PACKAGES)

baselines: | packages
	@bash scripts/apt-install $(BASELINES)

nats:
	bash scripts/nats-install '$(VENV)'
	@[ '$(VENV)' != .venv ] || $(GIVE_BACK)

$(BIN)/uv: | packages
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.lock uv

# What a node loads, compiled ahead. The demo needs no more.
.venv/node-installed: requirements.lock pyproject.toml | packages $(BIN)/uv
	bash scripts/python-install --python .venv --compile-bytecode --editable '.[node]'
	$(BIN)/python -m compileall -q schemas sdk services
	@touch $@
	@$(GIVE_BACK)

.venv/installed: .venv/node-installed
	bash scripts/python-install --python .venv --all-extras --requirements pyproject.toml
	@touch $@
	@$(GIVE_BACK)

.venv/harbor-installed: .venv/installed
	bash scripts/harbor-install
	@[ ! -e .venv/harbor ] || touch $@
	@$(GIVE_BACK)

demo: .venv/node-installed
	$(BIN)/python examples/patch_rewards.py $(ARGS)

test: setup baselines .venv/harbor-installed
	@bash scripts/compose-install
	-@bash scripts/nats-install .venv
	@$(GIVE_BACK)
	$(AS_ROOT) $(BIN)/python -m pytest --numprocesses 3 --dist loadfile $(ARGS)

bench: setup baselines .venv/harbor-installed
	-@bash scripts/nats-install .venv
	@$(GIVE_BACK)
	$(AS_ROOT) $(BIN)/python -m benchmarks $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command 'make lock' pyproject.toml -o requirements.lock $(ARGS)
