#!/usr/bin/env bash
# usage: units.sh FOLDER EXAMPLE
#
# The units in FOLDER are valid and hardened, and systemd's own activator gets work out of $ATTND, which reads EXAMPLE.
set -euo pipefail
if ! command -v systemd-analyze systemd-socket-activate >/dev/null; then
    echo "skipped: systemd's tools are not installed"
    exit 77
fi
folder=$(mktemp -d)
trap 'kill "${daemon-}" 2>/dev/null || true; rm -rf "$folder"' EXIT
cp -r "$1"/attnd*.{service,socket} "$1/user" "$folder"
cp "${2%/*}/user/attnd.socket" "$folder/user"
sed -i "s|^ExecStart=[^ ]*|ExecStart=$(realpath "$ATTND")|" "$folder"/*.service "$folder"/user/*.service

# It exits with 0 after a line that it does not understand.
verify() {
    local complaints
    complaints=$(XDG_RUNTIME_DIR=$folder systemd-analyze verify --man=no "$@" 2>&1 | grep attnd || true)
    [[ -z $complaints ]] || ! echo "$complaints"
}
verify "$folder"/attnd{,@0000:03:00.0}.{service,socket}
verify --user "$folder"/user/attnd.{service,socket}
grep -q '^DeviceAllow=/dev/dri/by-path/pci-%i-render' "$folder/attnd@.service"
[[ $(<"$folder/attnd@.service") != *char-drm* ]]
for unit in attnd attnd@; do
    grep -q '^After=.*modprobe@amdgpu' "$folder/$unit.service"
    grep -q '^Environment=.*--idle-exit' "$folder/$unit.service"
    systemd-analyze security --offline=true --threshold=20 "$folder/$unit.service" | tail -n 1
done
XDG_RUNTIME_DIR=$folder systemd-analyze security --user --offline=true --threshold=62 "$folder/user/attnd.service" | tail -n 1

export ATTND_SOCKET=$folder/attnd.sock
systemd-socket-activate --seqpacket --listen "$ATTND_SOCKET" "$ATTND" --device cpu --config "$2" 2>"$folder/log" &
daemon=$!
until grep -qs '^Listening on' "$folder/log"; do
    kill -0 "$daemon"
    sleep 0.02
done
"$ATTNCTL" submit
kill "$daemon"
wait "$daemon"
[[ -S $ATTND_SOCKET ]]
