#!/usr/bin/env bash
# Installs the C library that Cargo left in BUILT under PREFIX, which can then be moved.
# Usage: scripts/c-library.sh BUILT PREFIX
set -euo pipefail
built=${1:?usage: $0 BUILT PREFIX} prefix=${2:?usage: $0 BUILT PREFIX}
source=$(dirname "$0")/../bindings/c
read -r _ version _ < <("$built/zmlc" --version)

install -D --mode=644 "$source/include/zmlc.h" "$prefix/include/zmlc.h"
install -D --strip "$built/libzmlc_c.so" "$prefix/lib/libzmlc.so.1"
ln --symbolic --force libzmlc.so.1 "$prefix/lib/libzmlc.so"
objcopy --strip-debug --remove-section=.llvmbc --remove-section=.llvmcmd "$built/libzmlc_c.a" "$prefix/lib/libzmlc.a"

mkdir -p "$prefix/lib/pkgconfig" "$prefix/lib/cmake/zmlc"
for file in pkgconfig/zmlc.pc cmake/zmlc/zmlc-config.cmake cmake/zmlc/zmlc-config-version.cmake; do
    sed "s/@VERSION@/$version/" "$source/package/${file##*/}" >"$prefix/lib/$file"
done
