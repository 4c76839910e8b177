#include "ops/lora.h"

#include <algorithm>

#include "ops/operands.h"

namespace forerun {

LoraTerm LoraTerm::with_outputs(int count, const std::function<int(int)>& source_of) const {
  LoraTerm term{count, inputs, rank, a};
  term.b.reserve(std::size_t{1} * count * rank);
  for (int output = 0; output < count; ++output) {
    const int source = source_of(output);
    const Bf16* row = &b[std::size_t{1} * source * rank];
    term.b.insert(term.b.end(), row, row + rank);
    if (!gains.empty()) term.gains.push_back(gains[source]);
  }
  return term;
}

LoraTerm LoraTerm::with_inputs(int first, int count) const {
  LoraTerm term{outputs, count, rank, {}, b, gains, first_output};
  for (int k = 0; k < rank; ++k) {
    const Bf16* row = &a[std::size_t{1} * k * inputs + first];
    term.a.insert(term.a.end(), row, row + count);
  }
  return term;
}

int StackedLora::rank_of(const WeightSource& source) {
  std::vector<int> ranks(source.groups);
  for (const LoraTerm& term : source.lora) ranks[term.first_output / source.outputs] += term.rank;
  return round_up(std::ranges::max(ranks), kRankUnit);
}

StackedLora::StackedLora(const WeightSource& source)
    : rank(rank_of(source)),
      inputs(round_up(source.inputs, kInputUnit)),
      a(std::size_t{1} * source.groups * rank * inputs),
      b(std::size_t{1} * source.groups * source.outputs * rank) {
  std::vector<int> used(source.groups);  // of the rank
  for (const LoraTerm& term : source.lora) {
    const std::size_t group = term.first_output / source.outputs;
    FORERUN_CHECK(term.inputs == source.inputs &&
                  term.first_output % source.outputs + term.outputs <= source.outputs);
    const int first = used[group];
    used[group] += term.rank;
    for (std::size_t k = 0; k < term.a.size() / term.inputs; ++k)
      std::copy_n(&term.a[k * term.inputs], term.inputs, &a[(group * rank + first + k) * inputs]);
    for (std::size_t output = 0; output < term.b.size() / term.rank; ++output)
      std::copy_n(&term.b[output * term.rank], term.rank, &b[(term.first_output + output) * rank + first]);
    if (term.gains.empty()) continue;
    gains.resize(b.size() / rank, 1);
    std::ranges::copy(term.gains, &gains[term.first_output]);
  }
}

}  // namespace forerun
