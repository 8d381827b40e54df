#!/usr/bin/env bash
# A linker for rustc whose output runs on glibc 2.28. zig supplies that version's symbols; ZMLC_ZIG_PYTHON is a Python that has it.
set -euo pipefail
arguments=()
for argument in "$@"; do
    case $argument in
    # An older system's is too old for LLVM, and zig would put libc++ in its place.
    -lstdc++) arguments+=("$(g++ -print-file-name=libstdc++.a)") ;;
    # Nothing that is kept of LLVM calls the first three. The others are for gcc alone.
    -lz | -lzstd | -lxml2 | -B* | -fuse-ld=* | -m64) ;;
    # Unlike ld, zig would not fall back to an archive.
    -Wl,-Bdynamic) arguments+=("$argument" -Wl,-search_paths_first) ;;
    *) arguments+=("$argument") ;;
    esac
done
exec "$ZMLC_ZIG_PYTHON" -m ziglang cc -target "$(uname -m)-linux-gnu.2.28" -O2 -fPIC "$(dirname "$0")/newer.c" "${arguments[@]}"
