#!/usr/bin/env bash
# Cross-builds the runtime for aarch64. Then runs, under QEMU, its unit tests, and artifacts that
# ZMLC_PROGRAM builds here for x86-64. It needs Debian 12, and that program's CPU plugin.
# Usage: scripts/test-arm.sh ZMLC_PROGRAM BUILD_FOLDER
set -euo pipefail
if [ $# != 2 ]; then
    echo "usage: $0 ZMLC_PROGRAM BUILD_FOLDER" >&2
    exit 2
fi
zmlc=$(realpath -e "$1")
work=$(realpath -m "$2")
cd "$(dirname "$0")/.."
mkdir -p "$work"
scratch=$(mktemp -d "$work/scratch.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

scripts/system-packages.sh gcc-aarch64-linux-gnu libc6-dev-arm64-cross libstdc++6-arm64-cross libllvm22 qemu-user

# Debian's Rust has a standard library for aarch64. Installing it would displace another Rust, and
# need a second architecture in dpkg, so it is unpacked here, from package lists of its own.
if [ ! -d "$work/rust" ]; then
    echo "== unpack Debian's Rust"
    mkdir -p "$scratch/lists/partial"
    apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)"
        -o APT::Architectures::=amd64 -o APT::Architectures::=arm64)
    # An unrelated source that is down must not stop the download.
    "${apt[@]}" update || true
    (
        cd "$scratch"
        "${apt[@]}" download rustc-web rust-web-clippy libstd-rust-web-dev:amd64 libstd-rust-web-dev:arm64
        # The compiler's own library has the release in its name.
        "${apt[@]}" download "libstd-rust-web-$(dpkg-deb --field rustc-web_*.deb Version | cut -d. -f1,2):amd64"
        for package in *.deb; do dpkg-deb --extract "$package" rust; done
    )
    mv "$scratch/rust" "$work/rust"
fi

# A field of one of the pinned wheels.
pinned() { sed -n "/const $1: Wheel/,/^};/s/^ *$2: [^\"]*\"\([^\"]*\)\".*/\1/p" pjrt-plugins/src/wheels.rs; }
sha256=$(pinned CPU_AARCH64 sha256)
plugin=$work/plugin-$sha256.so
if [ ! -f "$plugin" ]; then
    echo "== fetch the aarch64 plugin"
    python3 -m pip download --quiet --no-deps --only-binary=:all: --platform manylinux_2_27_aarch64 \
        --dest "$scratch" "$(pinned CPU package)==$(pinned CPU version)"
    echo "$sha256 " "$scratch"/*.whl | sha256sum --check --quiet
    unzip -p "$scratch"/*.whl "$(pinned CPU files)" >"$scratch/plugin.so"
    mv "$scratch/plugin.so" "$plugin"
fi

echo "== build artifacts for x86-64"
models=tests/fixtures/models
for name in resnet_basic resnet_bottleneck; do
    "$zmlc" compile "$models/$name" -o "$scratch/$name.zmlc" --batches 1
done
mkdir "$scratch/llama"
cp "$models"/{llama3,tokenizer}/* "$scratch/llama"
llama=("$zmlc" compile "$scratch/llama" --lengths 8 --batches 1 --cache-dtype f32)
"${llama[@]}" -o "$scratch/llama.zmlc"
for format in q4_0 q8_0; do
    "${llama[@]}" -o "$scratch/$format.zmlc" --quantize "$format"
    "${llama[@]}" -o "$scratch/$format-no-kernels.zmlc" --quantize "$format" --no-kernels
done

# cross COMMAND ARGUMENTS: cargo, with that Rust. All three crates are always named, so that each is built once.
cross() {
    RUSTC=$work/rust/usr/bin/rustc LD_LIBRARY_PATH=$work/rust/usr/lib/x86_64-linux-gnu \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
        cargo "$1" --locked --target aarch64-unknown-linux-gnu --target-dir "$work/build" \
        --package zmlc-kernels --package zmlc-runtime --package zmlc-text "${@:2}"
}

echo "== clippy for aarch64"
RUSTC_WORKSPACE_WRAPPER=$work/rust/usr/bin/clippy-driver CLIPPY_ARGS=--deny=warnings cross check --all-targets

unset ZMLC_KERNEL_ISA
export ZMLC_CPU_PLUGIN=$plugin ZMLC_PLATFORM=cpu ZMLC_TEST_ARTIFACTS=$scratch

# check PROCESSOR BEST LACKING: the runtime must choose the set BEST, and the kernels' tests may leave out only LACKING.
check() {
    # A home with an empty cache, so that each lowered form is compiled.
    export QEMU_CPU=$1 ZMLC_HOME=$scratch/$1
    echo "== $1: unit tests"
    cross test --lib 2>&1 | tee "$scratch/log"
    local skipped
    skipped=$(sed -n 's/.*NOT TESTED: this processor lacks //p' "$scratch/log" | xargs)
    if [ "$skipped" != "$3" ]; then
        echo "error: on $1 the kernels' tests left out '$skipped' instead of '$3'" >&2
        exit 1
    fi
    echo "== $1: artifacts"
    ZMLC_TEST_ISA=$2 cross test --test arm -- --ignored
}

check cortex-a53 neon "dotprod bfdot"
check neoverse-n1 dotprod bfdot
check max,sve=off bfdot ""

echo "== neoverse-n1, held to neon"
ZMLC_KERNEL_ISA=neon ZMLC_TEST_ISA=neon cross test --test arm -- --ignored resnets
