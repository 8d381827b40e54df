#!/usr/bin/env bash
# Runs zmlc's checks on the platform that ZMLC_PLATFORM names, or else on the GPU, or else on the one that zmlc selects.
# Usage: run [--small] [--report FILE] [--seconds N] [CHECK...]
# Exit codes: 0 none failed, 1 some failed or none could run, 2 wrong usage.
set -uo pipefail
here=$(dirname "$(realpath "$0")")

# These share the device, and run side by side. The timed ones then have it in turn. The most important come first.
untimed=(kernels generation products families onnx-models strict ops mnist mnist-data custom-call convnet onnx smollm2)
timed=(llama-8b llama-8b-q4 bert resnet-50 llama-8b-fp8 transfer)
all=("${untimed[@]}" "${timed[@]}")
small=false report=$PWD/device-report.md limit=470 chosen=()
while (($#)); do
    if [[ $1 == --small ]]; then
        small=true
    elif [[ $1 == --report && -n ${2:-} ]]; then
        report=$(realpath -m "$2") && shift
    elif [[ $1 == --seconds && ${2:-} =~ ^[1-9][0-9]{0,5}$ ]]; then
        limit=$2 && shift
    elif [[ " ${all[*]} " == *" $1 "* && $1 != *" "* ]]; then
        chosen+=("$1")
    else
        echo "error: unknown or incomplete argument \`$1\`; the checks are ${all[*]}" >&2
        exit 2
    fi
    shift
done
is_chosen() { ((${#chosen[@]} == 0)) || [[ " ${chosen[*]} " == *" $1 "* ]]; }
: >"$report" || exit 1

python=${PYTHON:-python3}
if [[ -e /dev/nvidiactl ]]; then
    # Falling back to the CPU would prove nothing.
    export ZMLC_PLATFORM=${ZMLC_PLATFORM:-cuda}
    find_plugin='import glob, sys; print(*[it for root in sys.path for it in glob.glob(root + "/jax_plugins/xla_cuda*/xla_cuda_plugin.so")][:1])'
    plugin=${ZMLC_CUDA_PLUGIN:-$("$python" -c "$find_plugin" 2>/dev/null)}
    [[ -z $plugin ]] || export ZMLC_CUDA_PLUGIN=$plugin
fi
# The checks, and PyTorch, share the GPU's memory.
export ZMLC_GPU_PREALLOCATE=${ZMLC_GPU_PREALLOCATE:-false} RUST_BACKTRACE=0

devices=$("$here/bin/zmlc" devices 2>&1)
status=$?
echo "$devices"
printf '# Device checks\n\n```text\n%s\n%s\n%s\n```\n' "$("$here/bin/zmlc" --version)" "$devices" \
    "$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null)" >"$report"
((status == 0)) || exit 1
platform=$(awk '$1 == "*" { print $2 }' <<<"$devices")
work=$(mktemp -d -t zmlc-device-checks.XXXXXX) || exit 1
trap 'rm -rf "$work"' EXIT
data=$(realpath -m "${ZMLC_TEST_DATA:-$here/data}")
export ZMLC_PLATFORM=$platform ZMLC_TEST_PLATFORM=$platform ZMLC_TEST_BUNDLE=$here ZMLC_TEST_DATA=$data TMPDIR=$work

# Why a check cannot run here, or nothing.
obstacle() {
    case $1 in
    mnist-data | onnx-models) [[ -f $data/mnist/mnist.pt ]] || echo "there is no test data; set ZMLC_TEST_DATA" ;;
    custom-call) [[ $platform == cpu || $platform == cuda ]] || echo "the op has no body for $platform" ;;
    kernels) [[ $platform == cpu || $platform == cuda ]] || echo "they are for CUDA" ;;
    smollm2)
        if $small || [[ $platform != cpu ]]; then
            echo "it is for the CPU, at full size"
        elif [[ ! -f $data/reference/smollm2_greedy.json ]]; then
            echo "there is no test data; set ZMLC_TEST_DATA"
        elif ! timeout 60 "$here/bin/zmlc" inspect hf://HuggingFaceTB/SmolLM2-135M-Instruct &>/dev/null; then
            echo "the model cannot be had from the hub"
        fi
        ;;
    bert | resnet-50 | llama-*)
        "$python" -c 'import importlib.util as it; assert it.find_spec("torch") and it.find_spec("transformers")' 2>/dev/null ||
            echo "$python has no PyTorch and transformers; set PYTHON"
        ;;
    esac
}

# Ends a command, and all that it started, when the time is up.
in_time() { timeout --kill-after=3 $((limit > SECONDS ? limit - SECONDS : 1)) "$@"; }

# Each test has a process of its own, so that an abort hides no other. A filter that matches no test is a failure.
suite() {
    local tests=$work/$check.tests one
    one='out=$("$0" --include-ignored --exact "$1" 2>&1) && echo "passed: $1" || { printf "%s\nFAILED: %s\n" "$out" "$1"; exit 1; }'
    "$here/bin/suite" --include-ignored --list "$@" | sed -n 's/: test$//p' >"$tests"
    [[ -s $tests ]] || return
    in_time xargs --arg-file "$tests" --max-args 1 --max-procs $(($(nproc) < 4 ? $(nproc) : 4)) sh -c "$one" "$here/bin/suite" |
        tee "$work/$check.suite"
    ((PIPESTATUS[0] == 0)) || { grep '^FAILED: ' "$work/$check.suite"; false; }
}

perform() {
    case $1 in
    ops) if $small; then suite ops::linalg; else suite ops::; fi ;;
    mnist) suite examples::mnist_classifies ;;
    mnist-data) suite data::mnist:: ;;
    custom-call) suite custom_calls::the_example ;;
    strict) suite gpu::an_artifact_that ;;
    convnet) suite gpu::a_convolutional_net ;;
    onnx) suite onnx::a_file_goes ;;
    products) if $small; then suite gpu::narrow_weights; else suite gpu::every_block_format gpu::narrow_weights gpu::products::; fi ;;
    families) if $small; then suite models::families::encoder_decoders; else suite match_transformers_from encoders_and_their_heads encoder_decoders_match image_models_match; fi ;;
    onnx-models) if $small; then suite data::onnx::vit_f16; else suite data::onnx:: --skip random_graphs --skip thoroughly; fi ;;
    generation) if $small; then suite gpu::the_device_chooses; else suite gpu::the_device_chooses gpu::attention_is gpu::a_batch_reads; fi ;;
    kernels) if $small; then suite gpu::cuda::a_product; else suite gpu::cuda:: gpu::attention::; fi ;;
    smollm2) suite data::hub_models::smollm2_gives ;;
    transfer) in_time "$here/bin/examples/transfer_bench" $(if $small; then echo 65536; fi) ;;
    *) PYTHONPATH=$here in_time "$python" -B -m device "$here/bin/zmlc" "$1" "$work" $(if $small || [[ $platform == cpu ]]; then echo --small; fi) ;;
    esac
}

# Leaves CHECK.outcome, and adds to the report at once, so that a run that is cut short has one.
attempt() {
    local check=$1 began=$SECONDS outcome
    outcome=$(obstacle "$check")
    if [[ -n $outcome ]]; then
        outcome="NOT RUN: $outcome"
    elif ((SECONDS >= limit)); then
        outcome="FAILED: no time was left; run it alone, or with --seconds"
    elif perform "$check" &>"$work/$check.log"; then
        outcome="passed in $((SECONDS - began)) s"
    elif ((SECONDS >= limit)); then
        outcome="FAILED: the time ran out; run it alone, or with --seconds"
    else
        outcome=FAILED
    fi
    printf '%-12s %s\n' "$check" "$outcome" | tee "$work/$check.outcome"
    {
        printf '\n## %s: %s\n' "$check" "$outcome"
        [[ " ${timed[*]} " != *" $check "* || ! -f $work/$check.log ]] || printf '\n%s\n' "$(grep '^|' "$work/$check.log")"
        [[ $outcome != FAILED* || ! -f $work/$check.log ]] || printf '\n```text\n%s\n```\n' "$(tail -n 200 "$work/$check.log" | cut -c-500)"
    } >"$work/$check.part"
    flock "$report" cat "$work/$check.part" >>"$report"
}

echo
for check in "${untimed[@]}"; do
    is_chosen "$check" || continue
    while (($(jobs -rp | wc -l) * 4 >= $(nproc))); do wait -n; done
    attempt "$check" &
done
wait
for check in "${timed[@]}"; do
    ! is_chosen "$check" || attempt "$check"
done

outcomes=$(for check in "${all[@]}"; do cat "$work/$check.outcome" 2>/dev/null; done)
count() { grep -c "^[^ ]* *$1" <<<"$outcomes"; }
summary="on $platform: $(count passed) passed, $(count FAILED) failed, $(count 'NOT RUN') not run, in $SECONDS s"
printf '\n## Summary\n\n```text\n%s\n\n%s\n```\n' "$outcomes" "$summary" >>"$report"
echo "$summary; the report is $report"
(($(count FAILED) == 0 && $(count passed) > 0))
