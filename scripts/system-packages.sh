#!/usr/bin/env bash
# Installs what building zmlc needs on Debian, and any packages given as arguments, if they are missing.
set -euo pipefail

if [ -n "${MLIR_SYS_220_PREFIX:-}" ] && ! command -v dpkg-query >/dev/null; then
    exit 0
elif ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian. Install LLVM and MLIR 22 as docs/building.md says, and set MLIR_SYS_220_PREFIX." >&2
    exit 1
fi

packages=(ca-certificates cmake g++ git make unzip libzstd-dev zlib1g-dev libxml2-dev "$@")
if [ -z "${MLIR_SYS_220_PREFIX:-}" ]; then
    packages+=(libmlir-22-dev mlir-22-tools llvm-22-dev libclang-22-dev libpolly-22-dev)
fi
python3 -m pip --version >/dev/null 2>&1 || packages+=(python3-pip)
python3 -c 'import ensurepip' >/dev/null 2>&1 || packages+=(python3-venv)

missing=()
for package in "${packages[@]}"; do
    [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

echo "installing ${missing[*]}" >&2
as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
# An unrelated source that is down must not stop the install.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
