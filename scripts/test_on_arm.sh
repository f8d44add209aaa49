#!/usr/bin/env bash
# Run the CPU's products as ARM code, under QEMU, on an x86-64 Debian or Ubuntu with micromamba.
#
#   scripts/test_on_arm.sh FOLDER [linux|apple] [pytest's arguments]
#
# FOLDER keeps the emulator and an ARM Python. `apple` runs the code that an M1 is given.
set -euo pipefail
home=$(realpath -m "${1:?name a folder for the emulator}")
system=${2:-linux}
shift $(($# < 2 ? $# : 2))
cd "$(dirname "$0")/.."

if [ ! -e "$home/installed" ]; then
  mkdir -p "$home"
  (cd "$home" && apt-get download qemu-user-static && dpkg --extract qemu-user-static_*.deb qemu)
  CONDA_OVERRIDE_GLIBC=2.39 micromamba create --quiet --yes --no-pyc --prefix "$home/python" \
    --platform linux-aarch64 --override-channels --channel conda-forge \
    python=3.12 libstdcxx 'sysroot_linux-aarch64>=2.39'
  # The products need only these, at the versions that the package asks for.
  sed -nE 's/^ *"((llvmlite|mlx\[cpu\]|numpy|platformdirs|safetensors|xxhash)[^";]*).*/\1/p' \
    pyproject.toml >"$home/requirements.txt"
  python3 -m pip install --quiet --no-compile --target "$home/site" --only-binary :all: \
    --python-version 3.12 --platform=manylinux_2_{17,27,28,35}_aarch64 \
    --requirement "$home/requirements.txt" hypothesis ml_dtypes pytest
  touch "$home/installed"
fi

cpu=neoverse-n1 plugin=()
[ "$system" = linux ] || cpu=max,sve=off,pauth=off plugin=(-p tests.cpu.as_apple)
PYTHONPATH="$home/site:$PWD" PYTHONPYCACHEPREFIX="$home/pyc" XDG_CACHE_HOME="$home/cache" \
  exec "$home/qemu/usr/bin/qemu-aarch64-static" -cpu "$cpu" \
  -L "$home/python/aarch64-conda-linux-gnu/sysroot" -E "LD_LIBRARY_PATH=$home/python/lib" \
  "$home/python/bin/python" -m pytest "${plugin[@]}" -m "not metal and not slow" \
  tests/conformance/test_multipliers.py tests/cpu/test_arm.py "$@"
