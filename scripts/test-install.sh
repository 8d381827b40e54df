#!/usr/bin/env bash
# Gets zmlc in each way that a new user can, outside the checkout, by running the manual's own commands.
# All but `wheel` and `tarball` test the last commit. It needs the hub, and pip for the plugin.
# Usage: scripts/test-install.sh [wheel|tarball|install|git|path|package]...
set -euo pipefail
cd "$(dirname "$0")/.."
repository=$PWD
checks=("$@")
[ $# -gt 0 ] || checks=(wheel tarball install git path package)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The checks share their dependencies in one folder, apart from the checkout's own builds. Cargo takes
# sources from git or a registry never to change, and would mistake an earlier run's crates for these.
# So they are cleaned, and the link gives the registry that `cargo package` makes a new name.
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
mkdir -p "$target/test-install"
export CARGO_TARGET_DIR=$scratch/target
ln -s "$target/test-install" "$CARGO_TARGET_DIR"
cargo clean --quiet --locked --workspace

export ZMLC_CHECKOUT=$scratch/zmlc
git clone --quiet . "$ZMLC_CHECKOUT"
unset ZMLC_CPU_PLUGIN
export ZMLC_PLATFORM=cpu

fail() {
    echo "error: $*" >&2
    exit 1
}

# snippet FILE TEXT: the first code block of FILE that contains TEXT.
snippet() {
    awk -v text="$2" '
        /^```/ { if (inside && index(block, text)) { printf "%s", block; found = 1; exit }
                 inside = !inside; block = ""; next }
        { block = block $0 "\n" }
        END { exit !found }' "$ZMLC_CHECKOUT/$1" || fail "$1 has no code block with \`$2\`"
}

# follow FILE TEXT: runs that block in this shell.
follow() {
    local commands
    commands=$(snippet "$@")
    eval "$commands"
}

# The README's two commands, with the program in the folder $1, which must load nothing of LLVM's.
hub_model_to_text() {
    [ -x "$1/zmlc" ] || fail "there is no zmlc in $1"
    PATH=$1:$PATH
    zmlc --version
    follow README.md "zmlc compile hf://" | tee answer
    grep -Eqi 'light|scatter' answer || fail "the answer is not about the sky"
    echo 'func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }' >same.mlir
    LD_DEBUG=files LD_DEBUG_OUTPUT=loaded zmlc compile same.mlir -o same.zmlc
    if grep -E 'file=[^ ]*lib(LLVM|MLIR|clang)' loaded.*; then fail "zmlc loaded LLVM"; fi
}

check_wheel() {
    CARGO_TARGET_DIR=$target make --directory "$repository" wheel
    mkdir target && cp --recursive "$target/wheels" target
    python3 -m venv venv
    export PATH=$PWD/venv/bin:/usr/bin:/bin ZMLC_HOME=$PWD/home
    if command -v cargo rustc; then fail "Rust is on the PATH"; fi
    follow README.md "pip install"
    { snippet README.md "import torch, zmlc"; echo 'assert abs(zmlc.load("net.zmlc")(x)["result0"] - net(x).detach().numpy()).max() < 1e-5'; } |
        python -
    hub_model_to_text "$PWD/venv/bin"
    # The server's two commands, of which the first runs until it is stopped.
    (eval "exec $(snippet README.md "zmlc serve" | head -1)" 2>served) &
    trap "kill $!" EXIT
    until grep -qx ready served; do kill -0 $! && sleep 1 || fail "the server did not start: $(cat served)"; done
    eval "$(snippet README.md "zmlc serve" | tail -1)" | grep -q '"output_text"' || fail "the server gave no answer"
    [ -z "$(find home -name '*.so')" ] || fail "a second plugin was installed"
}

check_tarball() {
    local tarball file
    tarball=$(CARGO_TARGET_DIR=$target "$repository/scripts/dist.sh" "$target/dist")
    cp "$tarball" .
    follow docs/building.md "tar -xf"
    for file in LICENSE README.md docs/cli.md completions/{zmlc.bash,_zmlc,zmlc.fish} notices/{llvm,crates}.txt; do
        [ -s zmlc-*/"$file" ] || fail "the tarball lacks $file"
    done
    hub_model_to_text "$PWD"/zmlc-*/bin
    ZMLC=$(realpath zmlc-*/)
    follow docs/c.md "pkg-config"
    ./call same.zmlc | grep -qx 'result0 = 0' || fail "the C example did not run"
    cmake -B build -S "$ZMLC/examples" -DCMAKE_PREFIX_PATH="$ZMLC"
    cmake --build build
    build/chat smol.zmlc "Why is the sky blue?" | grep -Ei 'light|scatter' || fail "the C++ example's answer is not about the sky"
}

check_install() {
    export CARGO_INSTALL_ROOT=$PWD/root
    # The one change to the manual's command: an optimised build would take minutes longer.
    cargo() { command cargo "$@" --debug; }
    (cd "$ZMLC_CHECKOUT" && follow docs/building.md "export MLIR_SYS_220_PREFIX" && follow docs/building.md "cargo install")
    [ "$(ls root/bin)" = zmlc ] || fail "other programs were installed: $(ls root/bin)"
    hub_model_to_text "$PWD/root/bin"
}

# Runs the manual's model in a new crate, which gets zmlc from the block that contains $1.
new_crate() {
    follow docs/building.md "export MLIR_SYS_220_PREFIX"
    cargo new --quiet classify
    cd classify
    follow docs/building.md "$1"
    snippet docs/building.md "[profile.dev]" >>Cargo.toml
    local ensure_plugin
    ensure_plugin=$(snippet docs/building.md "ensure_plugin(")
    snippet docs/models.md "fn main()" | sed "/^fn main/a $ensure_plugin" >src/main.rs
    # Weights that always answer 7. They are safetensors: zmlc goes by a file's content, not its name.
    python3 - <<'PYTHON'
import json, math, struct
shapes = {"fc1.weight": [2, 784], "fc1.bias": [2], "fc2.weight": [10, 2], "fc2.bias": [10]}
header, end = {}, 0
for name, shape in shapes.items():
    start, end = end, end + 4 * math.prod(shape)
    header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
text = json.dumps(header).encode()
with open("mnist.pt", "wb") as file:
    file.write(struct.pack("<Q", len(text)) + text + bytes(end - 12) + struct.pack("<3f", 1, 0, 0))
PYTHON
    [ "$(cargo run)" = 7 ] || fail "the manual's model did not print 7"
}

check_git() { new_crate "cargo add zmlc --git"; }

check_path() { new_crate "cargo add zmlc --path"; }

check_package() {
    cd "$ZMLC_CHECKOUT"
    rm -rf "$CARGO_TARGET_DIR/package"
    # A packaged crate is built without the workspace's profile.
    CARGO_PROFILE_DEV_DEBUG=false cargo package --locked --workspace
    local crate name
    for crate in "$CARGO_TARGET_DIR"/package/*.crate; do
        name=$(basename "$crate" .crate)
        [ "$(stat --format=%s "$crate")" -lt 500000 ] || fail "$name is over 500 kB"
        tar -xOf "$crate" "$name/LICENSE" | cmp - LICENSE || fail "$name lacks the licence"
        grep -q '^description = ' <(tar -xOf "$crate" "$name/Cargo.toml") || fail "$name has no description"
    done
}

for check in "${checks[@]}"; do
    declare -F "check_$check" >/dev/null || fail "there is no check named $check"
done
for check in "${checks[@]}"; do
    echo "== $check" >&2
    mkdir "$scratch/$check"
    (
        cd "$scratch/$check"
        export ZMLC_HOME=$PWD/home
        "check_$check"
    )
    echo "== $check passed" >&2
done
