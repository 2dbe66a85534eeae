#!/bin/sh
# An install's bin/gesso. It finds LibTorch, and any libraries that came in a package, and becomes the program.
top=$(dirname "$(dirname "$(readlink -f "$0")")")
GESSO_TORCH=$("$top/libexec/gesso-find-torch") || exit
export GESSO_TORCH
search="$GESSO_TORCH/lib"

bundled="$top/lib/gesso/bundled"
if [ -d "$bundled" ]; then
  glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null | cut -d' ' -f2)
  can_load() { [ -d "$1" ] && printf '%s\n' "$(cat "$1/glibc-version")" "$glibc" | sort -CV; }
  if ! can_load "$bundled/lib"; then
    echo "error: This package needs glibc $(cat "$bundled/lib/glibc-version") or later, and this system has" \
      "${glibc:-another C library}. Use a newer system or container." >&2
    exit 2
  fi
  search="$search:$bundled/lib"
  if can_load "$bundled/newer"; then search="$search:$bundled/newer"; fi
  export VIPSHOME="$bundled"  # where libvips finds its HEIF and JPEG XL modules
fi

case "$top$GESSO_TORCH" in *[:\;]*)
  echo "error: The system's loader cannot use a path with : or ; in it. Move $top or $GESSO_TORCH." >&2
  exit 2
  ;;
esac
LD_LIBRARY_PATH="$search${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" exec "$top/libexec/gesso" "$@"
