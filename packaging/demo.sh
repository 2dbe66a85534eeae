#!/bin/sh
# An install's bin/gesso-demo. It teaches the miniature model a neon style in ./gesso-demo, and draws a prompt before
# and after. Its arguments go to `gesso train`.
set -eu
top=$(dirname "$(dirname "$(readlink -f "$0")")")
gesso="$top/bin/gesso"
work="$PWD/gesso-demo"
[ -d "$work" ] || cp -R "$top/share/gesso/demo" "$work"

draw() { "$gesso" sample --config "$work/gesso.toml" --prompt "a red circle" "$@"; }
exports=$("$gesso" train --new "$work/gesso.toml" "$@")
before=$(draw --out "$work/before.png")
after=$(draw --out "$work/after.png" --adapter "$(echo "$exports" | head -n 1)")
printf '\nBefore: %s\nAfter:  %s\n' "$before" "$after"
