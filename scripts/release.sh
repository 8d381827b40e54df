#!/usr/bin/env bash
# Builds the zmlc program and the libraries for C and Python as they are shipped, and prints their folder.
set -euo pipefail
cd "$(dirname "$0")/.."
built=$(realpath -m "${CARGO_TARGET_DIR:-target}/release")

# All that they may ask of the machine they run on; docs/building.md lists them too.
system_libraries='libc\.so\.6|libm\.so\.6|libgcc_s\.so\.1|libstdc\+\+\.so\.6|ld-linux-.*'
# Before glibc 2.34, these parts of it were separate files.
system_libraries+='|libdl\.so\.2|libpthread\.so\.0|librt\.so\.1'

# Apart, so that none gets features that only tests or other members ask for, such as the hub's client.
cargo build --locked --release --package zmlc --bin zmlc
cargo build --locked --release --package zmlc-c --package zmlc-python --lib

for file in zmlc libzmlc_c.so libzmlc_python.so; do
    needed=$(LC_ALL=C readelf --dynamic "$built/$file" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
    if others=$(grep -Evx "$system_libraries" <<<"$needed"); then
        echo "error: $file needs libraries that a machine without LLVM may lack: ${others//$'\n'/ }" >&2
        echo "  help: install LLVM's static libraries, unset MLIR_SYS_LINK_SHARED, and run \`cargo clean --release\`" >&2
        exit 1
    fi
done
echo "$built"
