#!/usr/bin/env bash
# Fails if the Rust API no longer has what the manual of the last release, or of another commit, shows.
# Usage: scripts/semver.sh [COMMIT]
set -euo pipefail
cd "$(dirname "$0")/.."
release=${1:-e0fafecd9653e2ba6c4fb19799a4f0a0e47411ec}
# It must know the JSON that the compiler's rustdoc writes.
tool_version=0.51.0
# zmlc-derive has only macros, which the tool does not read.
public=(zmlc zmlc-{compiler,ffi,media,models,onnx,pjrt-plugins,runtime,server,shape,text,weights})

if ! commit=$(git rev-parse --quiet --verify "$release^{commit}"); then
    echo "error: this clone has no commit $release" >&2
    echo "  help: if it is shallow, run \`git fetch --unshallow\`" >&2
    exit 1
fi
# Those of them that the release has.
mapfile -t crates < <(git show "$commit:Cargo.lock" | sed -n 's/^name = "\(.*\)"$/\1/p' | grep -Fx "$(printf '%s\n' "${public[@]}")")
work=$(realpath -m "${CARGO_TARGET_DIR:-target}/semver")
mkdir -p "$work"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tool=$work/tool-$tool_version/bin/cargo-semver-checks
if [ ! -x "$tool" ]; then
    # Optimising it would take longer than many runs of it.
    CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false cargo install --locked --debug cargo-semver-checks \
        --version "$tool_version" --root "$work/tool-$tool_version" --target-dir "$scratch/tool"
fi

# JSON is an unstable output. Unlocking it for rustdoc alone leaves the dependencies as they always build.
printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n' >"$work/rustdoc"
chmod +x "$work/rustdoc"

# describe TREE FOLDER: writes the API of each crate of TREE. Left to itself, the tool would
# build MLIR's bindings for every crate, and without the lock file.
describe() (
    cd "$1"
    export CARGO_TARGET_DIR=$work/build RUSTDOC=$work/rustdoc
    export RUSTDOCFLAGS="-Z unstable-options --output-format json --document-private-items --document-hidden-items --cap-lints allow"
    # The trees share their dependencies, and Cargo would mistake one's crates for the other's.
    cargo clean --quiet --locked --workspace
    rm -rf "$2" "$CARGO_TARGET_DIR/doc"
    cargo doc --locked --lib --no-deps --all-features "${crates[@]/#/--package=}"
    mv "$CARGO_TARGET_DIR/doc" "$2"
)

baseline=$work/$commit-$(rustc --version | cut -d' ' -f2)
git archive --prefix=release/ "$commit" | tar --extract --directory "$scratch"
[ -d "$baseline" ] || describe "$scratch/release" "$baseline"
python3 scripts/shown_api.py "$scratch/release" "$baseline" "$scratch/shown"
describe . "$work/current"

broken=()
for crate in "${crates[@]}"; do
    before=$scratch/shown/${crate//-/_}.json now=$work/current/${crate//-/_}.json
    echo "== $crate" >&2
    # Whatever the version numbers say, nothing may break.
    "$tool" semver-checks --release-type minor --baseline-rustdoc "$before" --current-rustdoc "$now" &&
        python3 scripts/reexports.py "$before" "$now" || broken+=("$crate")
done
# The tool does not see a changed type, but the compiler does.
echo "== the manual's snippets" >&2
cargo build --locked --workspace --lib
libraries=${CARGO_TARGET_DIR:-target}/debug
externs=()
for crate in "${public[@]//-/_}"; do
    externs+=(--extern "$crate=$libraries/lib$crate.rlib")
done
externs+=(--extern "serde=$(cargo build --quiet --locked --workspace --lib --message-format json | grep -o '/[^"]*/libserde-[^"]*\.rlib' | head -n 1)")
rustc --edition 2024 --crate-type lib --emit metadata --allow warnings --out-dir "$scratch" \
    -L "$libraries/deps" "${externs[@]}" "$scratch/shown/snippets.rs" || broken+=(snippets)

if [ ${#broken[@]} -gt 0 ]; then
    echo "error: the check against $release failed for ${broken[*]}" >&2
    exit 1
fi
