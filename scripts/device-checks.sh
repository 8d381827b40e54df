#!/usr/bin/env bash
# Builds the device checks into a folder that runs without Rust, LLVM or a network. A release build is also packed as FOLDER.tar.xz.
# Usage: scripts/device-checks.sh FOLDER [CARGO_PROFILE]
set -euo pipefail
folder=$(realpath -m "${1:?usage: $0 FOLDER [CARGO_PROFILE]}") profile=${2:-release}
cd "$(dirname "$0")/.."

# Only a folder that this script made is replaced.
if [[ -e $folder && ! -f $folder/bin/suite ]]; then
    echo "error: $folder exists, and is not a folder of device checks" >&2
    exit 1
fi

built=$(cargo build --locked --workspace --profile "$profile" --bin zmlc --test suite \
    --example mnist --example custom_call --example transfer_bench \
    --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')

rm -rf "$folder" "$folder.tar.xz"
install -sD "$(grep '/deps/suite-[^/]*$' <<<"$built")" "$folder/bin/suite"
install -sD "$(grep '/zmlc$' <<<"$built")" "$folder/bin/zmlc"
for example in mnist custom_call transfer_bench; do
    install -sD "$(grep "/examples/$example\$" <<<"$built")" "$folder/bin/examples/$example"
done
install scripts/run-device-checks.sh "$folder/run"
install -Dm644 -t "$folder/device" bench/device/*.py
cp --recursive --parents tests/fixtures/{torch,models,families} LICENSE "$folder"

if [[ -n ${ZMLC_TEST_DATA:-} ]]; then
    mkdir "$folder/data"
    (cd "$ZMLC_TEST_DATA" && cp --recursive --dereference --no-preserve=mode --parents \
        mnist onnx reports/{wrong,refused} reference/mnist_digits.txt reference/smollm2_* "$folder/data")
fi

if [[ $profile == release ]]; then
    # The programs share most of their code, so the dictionary must reach from one to the next.
    tar --create --sort=name --directory "$(dirname "$folder")" "$(basename "$folder")" |
        xz --x86 --lzma2=preset=2,dict=128MiB >"$folder.tar.xz"
    size=$(stat --format=%s "$folder.tar.xz")
    if ((size >= 48000000)); then
        echo "error: $folder.tar.xz has $size bytes, and must stay under 48 MB" >&2
        exit 1
    fi
    echo "wrote $folder.tar.xz ($size bytes)" >&2
fi
echo "the device checks are in $folder; start them with its \`run\`" >&2
