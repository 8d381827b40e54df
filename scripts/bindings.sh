#!/usr/bin/env bash
# Regenerates zmlc-pjrt-sys from the headers in the pinned wheels, and zmlc.h from bindings/c. With --check, only compares.
set -euo pipefail
cd "$(dirname "$0")/.."
work="${CARGO_TARGET_DIR:-target}/bindings"
mkdir -p "$work"

# Built with the rest, so that no crate is compiled again with other features.
cargo build --quiet --locked --workspace --bins
programs=${CARGO_TARGET_DIR:-target}/debug

# keep MADE OUTPUT
keep() {
    if [ "$mode" != --check ]; then
        cp "$1" "$2"
    elif ! diff -u "$2" "$1"; then
        echo "$2 is out of date: run \`make bindings\`" >&2
        exit 1
    fi
}

# generate REQUIREMENT SHA256 HEADER PREFIX OUTPUT
generate() {
    local dir="$work/$2"
    if [ ! -f "$dir/header.h" ]; then
        rm -rf "$dir"
        python3 -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.11 \
            --platform manylinux_2_27_x86_64 --dest "$dir" "$1"
        echo "$2 " "$dir"/*.whl | sha256sum --check --quiet
        unzip -p "$dir"/*.whl "$3" >"$dir/header.part"
        mv "$dir/header.part" "$dir/header.h"
        rm "$dir"/*.whl
    fi
    "$programs/zmlc-pjrt-bindgen" "$dir/header.h" "$4" >"$dir/$5"
    keep "$dir/$5" "pjrt-plugins/sys/src/$5"
}

mode="${1:-}"
generate xla-cpu-pjrt==0.0.1 55837b6b7b47daa717f2d9a5a03563ea0ceaa338d06a81a1e2d3f060d960decc \
    xla_plugins/xla_cpu_pjrt/include/pjrt_c_api.h PJRT_ pjrt.rs
generate jaxlib==0.8.1 22f489fb5c8be0da7be5e4957a10936b3760a169668f8b25c5d09c51c3ef47f6 \
    jaxlib/include/xla/ffi/api/c_api.h XLA_FFI_ xla_ffi.rs
"$programs/zmlc-c-header" >"$work/zmlc.h"
keep "$work/zmlc.h" bindings/c/include/zmlc.h
