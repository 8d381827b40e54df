TARGET := $(or $(CARGO_TARGET_DIR),target)
# Everything is built as one workspace, so that no crate is compiled twice with different features.
BUILD := cargo build --locked --workspace --lib --bins --examples
# The benchmarks' llama.cpp peer. Its build script turns target-cpu=native into GGML_NATIVE.
PEER := --manifest-path bench/llama/Cargo.toml
# A crate of its own, which compiles its model as it is built.
EMBEDDED := --manifest-path examples/embedded/Cargo.toml
PYTEST := 9.2.0
# It is installed without its dependencies, which leaves out its package for usage reports.
OPENVINO := 2026.5.1

.PHONY: setup demo test test-all semver test-data test-models test-onnx test-cuda test-stablehlo test-tpu test-graphs test-load test-clients test-no-gpu test-embedded fuzz device-checks test-device test-device-small test-c test-python test-frameworks test-ray test-arm wheel dist test-install lint bench bindings

# System packages, a debug build and the CPU plugin.
setup:
	scripts/system-packages.sh
	$(BUILD)
	$(TARGET)/debug/zmlc plugin install cpu

demo: setup
	@echo "== trace the MNIST model and write an artifact"
	$(TARGET)/debug/examples/mnist --export $(TARGET)/demo.zmlc
	@echo "== load the artifact in a second process"
	$(TARGET)/debug/examples/mnist $(TARGET)/demo.zmlc

test: setup
	scripts/system-packages.sh qemu-user
	cargo test --locked --workspace
ifdef ZMLC_TEST_DATA
	$(MAKE) test-data
endif

# All that CI runs, and then what is too slow for it. One after another, since they share the build folder.
test-all:
	.ci/run
	$(MAKE) semver
	$(MAKE) test-models
	$(MAKE) test-onnx
	$(MAKE) test-cuda
	$(MAKE) test-stablehlo
	$(MAKE) test-graphs
	$(MAKE) test-load
	$(MAKE) test-clients
	$(MAKE) test-device
	$(MAKE) test-frameworks
	$(MAKE) test-ray
	$(MAKE) test-arm
	$(MAKE) test-install

# The Rust API against what the last release's manual shows.
semver:
	scripts/system-packages.sh
	scripts/semver.sh

# The tests that need the data set in ZMLC_TEST_DATA, the hub or Python's packages.
test-data: setup $(TARGET)/venv/data
	ZMLC_TEST_PYTHON=$(abspath $(TARGET))/venv/data/bin/python \
		cargo test --locked --workspace --test suite -- --ignored data:: server::clients:: --skip data::cross::tpu:: --skip thoroughly
	@case "$$($(TARGET)/debug/zmlc plugin install tpu --compile-only 2>&1)" in \
		*"from versions: none"*) echo "NOT RUN: make test-tpu, because pip's index offers no version of libtpu" ;; \
		*) $(MAKE) test-tpu ;; \
	esac

# The StableHLO programs of `test-data`, all fully optimized, both lifted and as they came.
test-stablehlo: setup
	ZMLC_TEST_DATA="$${ZMLC_TEST_DATA:-../shared/data}" ZMLC_TEST_FULL=1 \
		cargo test --locked --workspace --test suite -- --ignored data::stablehlo::every_program

# Much-used hub models against transformers, from text, images and speech. ONLY=whisper takes those whose names have that.
test-models: setup $(TARGET)/venv/torch
	scripts/system-packages.sh espeak-ng
	ZMLC_TEST_TORCH_PYTHON=$(abspath $(TARGET))/venv/torch/bin/python ZMLC_TEST_MODEL=$(ONLY) \
		cargo test --locked --workspace --test suite -- --ignored --nocapture models::families::

# The standard's node tests, and small and random models against ONNX Runtime.
test-onnx: setup $(TARGET)/venv/onnx/older
	ZMLC_TEST_ONNX_PYTHON=$(abspath $(TARGET))/venv/onnx/bin/python \
		cargo test --locked --workspace --test suite -- --ignored --nocapture onnx::cases::

# The programs of the op tests and of the standard's node tests, compiled for an H100 too, and the slower tests of the forms for GPUs.
test-cuda: setup $(TARGET)/venv/onnx/older
	$(TARGET)/debug/zmlc plugin install cuda --compile-only
	ZMLC_TEST_DATA="$${ZMLC_TEST_DATA:-../shared/data}" ZMLC_TEST_TARGET=cuda:h100 ZMLC_TEST_ONNX_PYTHON=$(abspath $(TARGET))/venv/onnx/bin/python \
		cargo test --locked --workspace --test suite -- --include-ignored ops:: onnx::cases::the_standards thoroughly --skip server::

# Those of the tests on the data that need the TPU plugin. This fails if it cannot be installed.
test-tpu: setup
	$(TARGET)/debug/zmlc plugin install tpu --compile-only
	cargo test --locked --workspace --test suite -- --ignored data::cross::tpu::

# Kernels on against kernels off, for many more random graphs than `test` draws.
test-graphs: setup
	cargo test --locked --workspace --test suite -- --ignored kernels::differential:: kernels::maps:: sizes::

# The server under five minutes of load, and two of them behind nginx.
test-load: setup
	scripts/system-packages.sh nginx
	cargo test --locked --workspace --test suite -- --ignored --nocapture server::load::

# The server under OpenAI's package and five frameworks.
test-clients: setup $(TARGET)/venv/clients
	ZMLC_TEST_CLIENTS_PYTHON=$(abspath $(TARGET))/venv/clients/bin/python \
		cargo test --locked --workspace --test suite -- --ignored server::clients::thoroughly

# What the real CUDA plugin can confirm on a machine without NVIDIA's driver.
test-no-gpu: setup
	$(TARGET)/debug/zmlc plugin install cuda --compile-only
	cargo test --locked --workspace --lib --test suite -- --ignored without_a_device:: accelerators::

# The embedded example as it would ship: its size, what it links, and a run beside its plugin.
test-embedded: setup
	cargo build --locked --release $(EMBEDDED) --target-dir $(TARGET)/embedded
	ZMLC_TEST_EMBEDDED=$(abspath $(TARGET))/embedded/release/embedded \
		cargo test --locked --workspace --test suite -- --ignored deployment::

# The C library as it is installed, under AddressSanitizer.
test-c: setup
	scripts/system-packages.sh cmake make pkg-config
	scripts/c-library.sh $(TARGET)/debug $(TARGET)/c
	ZMLC_TEST_C_PREFIX=$(abspath $(TARGET))/c cargo test --locked --workspace --test suite -- --ignored c_api::

# A wheel of the debug build, installed as a user would.
$(TARGET)/test-wheel: setup $(TARGET)/venv/wheel
	$(TARGET)/venv/wheel/bin/python scripts/pack_wheel.py $(TARGET)/debug $@ --quick

# Runs the Python tests with these arguments in that environment, on that wheel.
define pytest
	$(TARGET)/venv/$(1)/bin/pip install --quiet $(TARGET)/test-wheel/*.whl pytest==$(PYTEST)
	$(TARGET)/venv/$(1)/bin/pip install --quiet --force-reinstall --no-deps $(TARGET)/test-wheel/*.whl
	ZMLC_TEST_EXAMPLES=$(abspath $(TARGET))/debug/examples $(3) $(TARGET)/venv/$(1)/bin/pytest --quiet -p no:cacheprovider $(addprefix bindings/python/tests/,$(2))
endef

test-python: $(TARGET)/test-wheel $(TARGET)/venv/python
	$(call pytest,python,module)

# Compiling PyTorch modules and JAX functions, and calls with their tensors.
test-frameworks: $(TARGET)/test-wheel $(TARGET)/venv/torch $(TARGET)/venv/bench
	$(call pytest,torch,frameworks/test_torch.py)
	$(call pytest,bench,frameworks/test_jax.py)

# The Ray example on two workers, of which one is killed. It gets a network of its own.
test-ray: $(TARGET)/test-wheel $(TARGET)/venv/ray
	scripts/system-packages.sh iproute2
	$(call pytest,ray,frameworks/test_ray.py,RAY_USAGE_STATS_ENABLED=0 unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -)

# The runtime for aarch64, under QEMU.
test-arm: setup
	scripts/test-arm.sh $(TARGET)/debug/zmlc $(TARGET)/arm

fuzz: $(TARGET)/venv/onnx/older
	scripts/system-packages.sh
	scripts/fuzz.sh $(FUZZ_SECONDS)

# An archive of programs and fixtures that runs without Rust, LLVM or a network. PROFILE=dev gives only its folder, sooner.
device-checks:
	scripts/system-packages.sh xz-utils
	scripts/device-checks.sh $(TARGET)/device-checks $(PROFILE)

# The archive, unpacked elsewhere and with no network. ONLY="ops transfer" runs some of the checks.
test-device: device-checks $(TARGET)/venv/torch
	folder=$$(mktemp -d) && trap 'rm -rf $$folder' EXIT && \
	tar --extract --file $(TARGET)/device-checks.tar.xz --directory $$folder && \
	PYTHON=$(abspath $(TARGET))/venv/torch/bin/python unshare --map-root-user --net env --unset=ZMLC_TEST_DATA \
		$$folder/device-checks/run --report $(TARGET)/device-report.md --seconds 1800 $(ONLY)

# Their small size, from the debug build.
test-device-small: setup
	scripts/device-checks.sh $(TARGET)/device-checks-small dev
	$(TARGET)/device-checks-small/run --small --report $(TARGET)/device-report.md --seconds 900

# The zmlc command and the Python module, which need no Rust or LLVM.
wheel: $(TARGET)/venv/wheel
	scripts/system-packages.sh
	built=$$(scripts/release.sh) && $</bin/python scripts/pack_wheel.py $$built $(TARGET)/wheels
	$</bin/auditwheel show $(TARGET)/wheels/*.whl | tr '\n' ' ' | grep -E 'consistent with +the +following +platform +tag: +"manylinux_2_(1[0-9]|2[0-8])_'

# A tarball of the zmlc program and the C library, likewise.
dist:
	scripts/system-packages.sh
	scripts/dist.sh $(TARGET)/dist

# Each way to get zmlc, from outside the checkout. ONLY="tarball package" runs some of the checks.
test-install:
	scripts/system-packages.sh cmake pkg-config
	scripts/test-install.sh $(ONLY)

lint: $(TARGET)/venv/lint
	scripts/system-packages.sh
	cargo fmt --all --check
	cargo fmt $(PEER) --check
	cargo fmt $(EMBEDDED) --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	cargo clippy --locked --package zmlc --lib --no-default-features -- --deny warnings
	cargo clippy --locked --release $(EMBEDDED) --target-dir $(TARGET)/embedded -- --deny warnings
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir $(TARGET) -- --deny warnings
	RUSTDOCFLAGS="--deny warnings" cargo doc --locked --workspace --no-deps
	scripts/bindings.sh --check
	$</bin/ruff format --check .
	$</bin/ruff check .
	$</bin/mypy bench bindings/python/zmlc bindings/python/examples scripts/pack_wheel.py scripts/shown_api.py

# ONLY="decode prefill" measures some of the groups in bench/run.py; ROUNDS=3 takes fewer samples.
# ZOO="swin lstm" measures some of the models of the zoo, or of the groups hybrids, formats and families.
# LEVELS=best or LEVELS="best avx2" measures some of the levels in bench/driver/levels.py.
bench: $(TARGET)/venv/bench $(TARGET)/venv/torch
	scripts/system-packages.sh cmake espeak-ng
	$</bin/pip install --quiet --no-deps openvino==$(OPENVINO)
	$(BUILD) --release
	RUSTFLAGS="-C target-cpu=native" cargo build --locked --release $(PEER) --target-dir $(TARGET)/peer
ifneq ($(findstring avx2,$(or $(LEVELS),avx2)),)
	RUSTFLAGS="-C target-cpu=x86-64-v3" cargo build --locked --release $(PEER) --target-dir $(TARGET)/peer-avx2
endif
	$(TARGET)/release/zmlc plugin install cpu
	$</bin/python bench/run.py $(TARGET)/release $(TARGET)/peer/release/llama-peer $(TARGET)/bench \
		--avx2-peer $(TARGET)/peer-avx2/release/llama-peer --levels "$(LEVELS)" \
		--torch $(TARGET)/venv/torch/bin/python \
		$(ONLY) $(if $(ROUNDS),--rounds $(ROUNDS))

bindings:
	scripts/system-packages.sh
	scripts/bindings.sh

$(TARGET)/venv/lint: scripts/lint-requirements.txt
$(TARGET)/venv/bench: bench/requirements.txt
$(TARGET)/venv/data: tests/requirements.txt
$(TARGET)/venv/clients: tests/clients/requirements.txt
$(TARGET)/venv/onnx: tests/onnx/requirements.txt
$(TARGET)/venv/torch: bench/torch-requirements.txt
$(TARGET)/venv/wheel: scripts/wheel-requirements.txt
$(TARGET)/venv/python: bindings/python/tests/requirements.txt
$(TARGET)/venv/ray: bindings/python/examples/requirements.txt
$(addprefix $(TARGET)/venv/,lint bench clients data onnx torch wheel python ray):
	scripts/system-packages.sh
	python3 -m venv --clear $@
	$@/bin/pip install --quiet --requirement $< || { rm -rf $@; exit 1; }
	touch $@

# The last release that ships the standard's node tests as files.
$(TARGET)/venv/onnx/older: $(TARGET)/venv/onnx
	$</bin/pip install --quiet --no-deps --upgrade --target $@ onnx==1.22.0
	touch $@
