PYTHON ?= python3
VENV ?= .venv
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

RELEASES ?= $(shell cat tools/releases.txt)
ALLOCATOR_TESTS = $(addprefix tests/python/test_,allocator.py notebook.py several_gpus.py sharing.py verdicts.py)
QUICK_TESTS = -m "quick and not gpu" $(shell grep -l mark.quick tests/python/test_*.py)

.PHONY: install demo check test test-allocator test-releases lint test-numa test-gpu fuzz bench kernels shims wheel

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
	$(VENV)/bin/python tools/check_imports.py

# For daily work.
check: $(VENV)/.ready
	$(VENV)/bin/maturin develop --locked
	cargo fmt --check
	$(VENV)/bin/ruff check
	cargo test --locked --lib --test c_header --test graphs --test giving_back --test several_gpus
	$(VENV)/bin/pytest -q -n 2 $(QUICK_TESTS)
	FAKE_CUDA=1 $(VENV)/bin/pytest -q -n 2 $(ALLOCATOR_TESTS)

test: install test-allocator
	cargo test --locked
	cargo run --locked --example custom_policy
	cargo run --locked --example train_mlp
	$(VENV)/bin/pytest -n 2 -m "not gpu and not simulated"

# PyTorch's CUDA allocator interface, on simulated GPUs.
test-allocator: install
	FAKE_CUDA=1 $(VENV)/bin/pytest -n 2 $(ALLOCATOR_TESTS)

# The wheel on each release of PyTorch, or those in RELEASES. Each takes about 6 GB to install.
test-releases: wheel
	for release in $(RELEASES); do \
		python=target/releases/$$release/bin/python && \
		uv venv --quiet --allow-existing --python $(VENV)/bin/python target/releases/$$release && \
		uv pip install --quiet --python $$python --reinstall-package halomem \
			torch==$$release numpy pytest pytest-xdist setuptools $(shell grep -e ^transformers -e ^accelerate requirements-dev.txt) dist/*.whl && \
		echo "PyTorch $$release" && \
		$$python -m pytest -q -n 2 $(QUICK_TESTS) && \
		FAKE_CUDA=1 $$python -m pytest -q -n 2 $(ALLOCATOR_TESTS) || exit; \
	done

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

# It needs a nightly Rust and cargo-fuzz. An input that takes more memory than this is a failure.
fuzz:
	mkdir -p fuzz/corpus
	cargo +nightly fuzz run files fuzz/corpus fuzz/seeds tests/data -- -rss_limit_mb=1024 -malloc_limit_mb=256

bench: install
	$(VENV)/bin/python -m pip install --quiet -r bench/requirements.txt
	cargo bench --locked --bench copies --bench allocate --bench replay --bench cuda_pool
	$(VENV)/bin/python bench/table.py
	$(VENV)/bin/python bench/run.py $(ARGS)
	$(VENV)/bin/python bench/turns.py resnet@90%
	$(VENV)/bin/python bench/loading.py
	$(VENV)/bin/python bench/largest.py
	$(VENV)/bin/python bench/planning.py
	$(VENV)/bin/python bench/soak.py
	$(VENV)/bin/python bench/soak.py --tight

kernels: $(VENV)/.ready
	$(VENV)/bin/python kernels/compile.py kernels/*.cu

shims: install
	$(VENV)/bin/python tools/prebuild_shims.py

# Zig links against an old C library. auditwheel refuses a wheel that needs more than its tag says.
wheel: shims
	rm -rf dist target/wheels
	$(VENV)/bin/maturin build --release --locked --zig --compatibility manylinux_2_28 --out target/wheels
	$(VENV)/bin/auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
		--exclude 'libc10*.so' --exclude 'libtorch_c*.so' --wheel-dir dist target/wheels/*.whl

include kernels/kernels.mk
