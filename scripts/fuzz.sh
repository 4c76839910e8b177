#!/usr/bin/env bash
# fuzz.sh [SECONDS] [NAME...] builds tests/fuzz/NAME_fuzz.cc, by default all of them, and runs each for that
# long, by default a minute. It fails if any has a finding, whose input is then in build-fuzz/findings/; to
# repeat one, run `build-fuzz/NAME_fuzz FILE`. Corpora grow from run to run in build-fuzz/corpus/.
# A target may have seeds in tests/fuzz/seeds/NAME/ and a dictionary in tests/fuzz/NAME.dict.
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=60
if [[ ${1-} =~ ^[0-9]+$ ]]; then
  seconds=$1
  shift
fi
names=("$@")
if ((${#names[@]} == 0)); then
  mapfile -t names < <(basename -s _fuzz.cc tests/fuzz/*_fuzz.cc)
fi

cmake -S tests/fuzz -B build-fuzz -G Ninja -DCMAKE_CXX_COMPILER=clang++-22 --log-level=WARNING
cmake --build build-fuzz --target "${names[@]/%/_fuzz}"
python3 tests/fuzz/binary_seeds.py build-fuzz/corpus

# A target that crashes leaves its files behind.
TMPDIR=$(mktemp -d)
trap 'rm -rf "$TMPDIR"' EXIT
export TMPDIR UBSAN_OPTIONS=print_stacktrace=1

status=0
for name in "${names[@]}"; do
  log=build-fuzz/$name.log
  mkdir -p "build-fuzz/corpus/$name" build-fuzz/findings
  arguments=(-max_total_time="$seconds" -max_len=4096 -timeout=10 -malloc_limit_mb=512
    -artifact_prefix="build-fuzz/findings/$name-" "build-fuzz/corpus/$name")
  if [[ -d tests/fuzz/seeds/$name ]]; then arguments+=("tests/fuzz/seeds/$name"); fi
  if [[ -f tests/fuzz/$name.dict ]]; then arguments+=(-dict="tests/fuzz/$name.dict"); fi
  if "build-fuzz/${name}_fuzz" "${arguments[@]}" 2>"$log"; then
    echo "$name: $(grep -m1 -P '^#\d+\tDONE' "$log")"
  else
    sed '/^#[0-9]/d' "$log" | tail -n 80
    echo "$name: FAILED; see $log"
    status=1
  fi
done
exit "$status"
