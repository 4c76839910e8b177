#!/usr/bin/env bash
# Runs the CUDA tests of a build folder under each of compute-sanitizer's tools.
set -euo pipefail

for tool in memcheck racecheck synccheck initcheck; do
  for program in backend_test engine_test; do
    echo "== $tool $program"
    compute-sanitizer --tool "$tool" --error-exitcode 1 "$1/$program" --gtest_brief=1 --gtest_filter='*/cuda'
  done
done
