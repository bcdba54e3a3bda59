PYTHON ?= python3
VENV ?= .venv
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

.PHONY: install demo test lint test-numa test-gpu bench kernels wheel

$(VENV)/.ready: requirements-dev.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

install: $(VENV)/.ready
	$(VENV)/bin/maturin develop --release --locked

demo: install
	examples/demo.sh

lint: $(VENV)/.ready
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features -- -D warnings
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy

test: install
	cargo test --locked
	cargo run --locked --profile test --example custom_policy
	cargo run --locked --profile test --example train_mlp
	$(VENV)/bin/pytest -n 2 -m "not gpu"

target/guest/.ready: .ci/guest/setup
	$< $(@D)

# In an emulated machine with three NUMA nodes. It needs Debian's packages, libhwloc-dev and libudev-dev.
test-numa: export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER = .ci/guest/run target/guest
test-numa: target/guest/.ready
	cargo test --locked --test guest -- --ignored --test-threads 1 --nocapture --skip silent_firmware
	HMAT=off cargo test --locked --test guest -- --ignored --nocapture silent_firmware
	cargo test --locked --test guest --features hwloc -- --ignored --test-threads 1 topology

test-gpu: install
	cargo test --locked --lib -- --ignored
	$(VENV)/bin/pytest -n 4 -m "gpu and not whole_card"
	$(VENV)/bin/pytest -m whole_card

bench: install
	$(VENV)/bin/python -m pip install --quiet -r bench/requirements.txt
	cargo bench --locked --bench copies --bench allocate --bench replay --bench cuda_pool
	$(VENV)/bin/python bench/run.py $(ARGS)
	$(VENV)/bin/python bench/planning.py
	$(VENV)/bin/python bench/soak.py
	$(VENV)/bin/python bench/soak.py --tight

kernels: $(VENV)/.ready
	$(VENV)/bin/python kernels/compile.py kernels/*.cu

wheel: $(VENV)/.ready
	$(VENV)/bin/maturin build --release --locked --out dist

include kernels/kernels.mk
