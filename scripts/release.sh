#!/usr/bin/env bash
# Builds the zmlc program and the libraries for C and Python as they are shipped, and prints their folder.
set -euo pipefail
cd "$(dirname "$0")/.."
built=$(realpath -m "${CARGO_TARGET_DIR:-target}/release")

venv=${CARGO_TARGET_DIR:-target}/venv/wheel
make --no-print-directory "$venv" >&2
ZMLC_ZIG_PYTHON=$(realpath "$venv")/bin/python
export ZMLC_ZIG_PYTHON

# All that they may ask of the machine they run on: glibc 2.28, of which these are the parts.
system_libraries='lib(c|m|dl|pthread|rt|util)\.so\.[0-9]|ld-linux-.*'

# Apart, so that none gets features that only tests or other members ask for, such as the hub's client.
build() { cargo rustc --locked --release --package "$@" -- -C linker-flavor=gcc -C "linker=$PWD/scripts/old-glibc/link.sh"; }
build zmlc --bin zmlc
build zmlc-c --lib
build zmlc-python --lib

for file in zmlc libzmlc_c.so libzmlc_python.so; do
    needed=$(LC_ALL=C readelf --dynamic "$built/$file" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
    if others=$(grep -Evx "$system_libraries" <<<"$needed"); then
        echo "error: $file needs libraries that a machine without LLVM may lack: ${others//$'\n'/ }" >&2
        echo "  help: install LLVM's static libraries, unset MLIR_SYS_LINK_SHARED, and run \`cargo clean --release\`" >&2
        exit 1
    fi
    if LC_ALL=C readelf --version-info "$built/$file" | grep -E 'GLIBC_2\.(29|[3-9][0-9])' >&2; then
        echo "error: $file needs a glibc after 2.28" >&2
        exit 1
    fi
done
echo "$built"
