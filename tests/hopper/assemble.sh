#!/bin/sh
# Usage: assemble.sh PTX...
# Assembles NVIDIA modules as the driver will. The assembler answers code that it cannot pipeline, or registers
# that it cannot move between warpgroups, with a note and a much slower kernel; here any such note is a failure.
set -eu

if ! command -v ptxas >/dev/null; then
    echo "skipped: ptxas, from the CUDA toolkit, is not installed"
    exit 77
fi
code=$(mktemp)
trap 'rm -f "$code"' EXIT
for module in "$@"; do
    target=$(awk '$1 == ".target" { print $2; exit }' "$module")
    if ! report=$(ptxas --verbose --gpu-name "$target" --output-file "$code" "$module" 2>&1) ||
        echo "$report" | grep -q '(C75'; then
        echo "$module: $report"
        exit 1
    fi
done
