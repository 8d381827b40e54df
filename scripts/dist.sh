#!/usr/bin/env bash
# Builds the tarball of the zmlc program and the C library into FOLDER, and prints its path.
# Usage: scripts/dist.sh FOLDER
set -euo pipefail
folder=$(realpath -m "${1:?usage: $0 FOLDER}")
cd "$(dirname "$0")/.."

built=$(scripts/release.sh)
read -r _ version _ < <("$built/zmlc" --version)
name=zmlc-$version-$(uname -m)-linux
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
stage=$scratch/$name
zmlc=$stage/bin/zmlc
install -D --strip "$built/zmlc" "$zmlc"
scripts/c-library.sh "$built" "$stage"

cp --recursive LICENSE README.md docs bindings/c/examples "$stage"
mkdir "$stage/completions"
"$zmlc" completions bash >"$stage/completions/zmlc.bash"
"$zmlc" completions zsh >"$stage/completions/_zmlc"
"$zmlc" completions fish >"$stage/completions/zmlc.fish"
python3 scripts/notices.py "$stage/notices" zmlc-c

mkdir -p "$folder"
tar --create --gzip --file "$folder/$name.tar.gz.part" --directory "$scratch" \
    --sort=name --owner=0 --group=0 --numeric-owner --mode=u+w,go=u-w "$name"
mv "$folder/$name.tar.gz.part" "$folder/$name.tar.gz"

echo "$folder/$name.tar.gz"
