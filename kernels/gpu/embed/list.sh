#!/bin/sh
# Usage: list.sh OUTPUT NAME.TARGET.SUFFIX.gz...
# Lists code objects for modules.c. Neither the build nor a compiler cache knows that the assembler reads them, so the
# list ends with their checksum: that is what gets a changed code object embedded again.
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
echo "/* $(cat /dev/null "$@" | cksum) */" >>"$output"
