#!/usr/bin/env bash
# Usage: fuzz.sh [SECONDS [TARGET...]]. Fuzzes the file readers, all at once, for 10 minutes by default.
# Needs cargo-fuzz and a C++ compiler. Corpora, logs and failing inputs go to target/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds="${1:-600}"
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || targets=(artifact gguf index onnx pickle)
work="${CARGO_TARGET_DIR:-target}/fuzz"
fixtures=weights/tests/fixtures

# The readers are safe Rust, so a sanitizer, which needs a nightly compiler, would add little.
cargo fuzz build --features onnx --sanitizer none --codegen-units 16 --target-dir "$work"

mkdir -p "$work"/corpus/{artifact,gguf,index,onnx,pickle}
cp runtime/tests/artifacts/manifest.json "$work/corpus/artifact"
find tests -name '*.zmlc' -exec cp {} "$work/corpus/artifact" \;
for file in tests/fixtures/models/*.gguf; do
    head -c 12288 "$file" >"$work/corpus/gguf/${file##*/}"
done
printf 'GGUF\3\0\0\0\1\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0a\1\0\0\0\0\1\0\0\0\0\0\0\14\0\0\0\0\0\0\0\0\0\0\0\0' \
    >"$work/corpus/gguf/one-block"
cp "$fixtures/index.json" "$work/corpus/index"
echo '{"weight_map": {"outside": "sub/../../outside"}}' >"$work/corpus/index/outside"
"$work/../venv/onnx/bin/python" -B tests/onnx/seeds.py "$work/corpus/onnx"
cp "$fixtures"/*.{pt,npz,npy} "$fixtures/views.expected" "$work/corpus/pickle"
for name in module nested sparse views views.protocol5; do
    unzip -p "$fixtures/$name.pt" '*data.pkl' >"$work/corpus/pickle/$name.pkl"
done

# The targets write each input to a file in here.
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
built="$work/$(rustc --print host-tuple)/release"
jobs=()
for target in "${targets[@]}"; do
    RUST_BACKTRACE=0 TMPDIR="$scratch" nice -n 5 "$built/$target" "$work/corpus/$target" \
        -max_total_time="$seconds" -rss_limit_mb=1024 -timeout=20 -max_len=16384 -print_final_stats=1 \
        -artifact_prefix="$work/$target-" 2>"$work/$target.log" &
    jobs+=($!)
done

status=0
for at in "${!targets[@]}"; do
    log="$work/${targets[at]}.log"
    if wait "${jobs[at]}"; then
        echo "${targets[at]}: $(grep DONE "$log")"
    else
        echo "${targets[at]} failed:"
        tail -n 20 "$log"
        status=1
    fi
done
exit $status
