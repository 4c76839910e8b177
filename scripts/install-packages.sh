#!/usr/bin/env bash
# Installs the missing Debian or Ubuntu packages of the groups named: build, test, arm, lint, fuzz.
set -euo pipefail

build=(ca-certificates cmake g++ ninja-build pkg-config libboost-dev libcli11-dev libcurl4-openssl-dev libedit-dev
  libfmt-dev libgif-dev libjpeg-dev libopenmpi-dev libpcre2-dev libpng-dev libssl-dev libutf8proc-dev
  libwebp-dev libxxhash-dev libzip-dev nlohmann-json3-dev prometheus-cpp-dev python3-dev python3-venv zlib1g-dev)
test=(ccache chromium chromium-driver iproute2 libgmock-dev libgtest-dev time)
fuzz=(clang-22 libclang-rt-22-dev)
lint=("${fuzz[@]}" clang-format-22 clang-tidy-22 git g++-aarch64-linux-gnu)  # the last has the headers for NEON's kernels
arm=(g++-aarch64-linux-gnu qemu-user)

packages=()
for group in "$@"; do
  declare -n listed=$group
  packages+=("${listed[@]}")
done

if ! command -v apt-get >/dev/null; then
  echo "This system has no apt-get. If the build fails, install its equivalents of: ${packages[*]}" >&2
  exit 0
fi

missing=()
for package in "${packages[@]}"; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

echo "Installing ${missing[*]}" >&2
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
