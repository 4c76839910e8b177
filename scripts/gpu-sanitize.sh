#!/usr/bin/env bash
# Runs the CUDA tests of a build folder under compute-sanitizer.
set -euo pipefail

check() {
  echo "== $1 $2"
  compute-sanitizer --tool "$1" --error-exitcode 1 "$2" --gtest_brief=1 --gtest_filter='*/cuda'
}

for tool in memcheck racecheck synccheck initcheck; do
  check "$tool" "$1/backend_test"
done
# The engine's tests get only memcheck. They launch the same kernels thousands of times, on which synccheck
# runs out of GPU memory, and racecheck and initcheck are very slow.
check memcheck "$1/engine_test"
