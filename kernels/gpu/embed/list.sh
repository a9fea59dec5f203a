#!/bin/sh
# Usage: list.sh OUTPUT NAME.TARGET.SUFFIX.gz...
# Lists code objects for modules.c. The list is written even if it is unchanged: that is what makes the build
# embed a code object again.
set -eu

output=$1
shift
number=0
for packed in "$@"; do
    path=${packed%.gz}
    stem=${path##*/}
    stem=${stem%.*}
    echo "MODULE($number, \"${stem##*.}\", \"${stem%.*}\", \"$path\")"
    number=$((number + 1))
done >"$output"
