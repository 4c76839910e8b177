#pragma once

#include <bit>
#include <cstdint>

#include "state/sequences.h"

// Lookup scans only the last kLookupWindow tokens of a text or a prediction. For older ones, a hash table
// holds where each n-gram of a few lengths last ended, so a round costs the same at any length.
//
// A bucket keeps the largest entry, whatever the order of the writes, so all ranks build the same table.
// Entries are only hints: lookup compares the tokens themselves.
namespace forerun {

constexpr int kLookupWindow = 4096;
constexpr int kMaxMatchLength = 32;  // a longer match says no more about what comes next

// Flags an index in the prediction, so that it outranks every index in the text.
constexpr std::uint32_t kInPrediction = 1U << 31;

HOST_DEVICE constexpr bool is_indexed_length(int length) {
  return length == 2 || length == 4 || length == 8 || length == kMaxMatchLength;
}

// The matches that end before this index are left to the table. No match ends at a source's last token.
HOST_DEVICE constexpr int window_start(int source_length) {
  return greater(source_length - 1 - kLookupWindow, 0);
}

// The table size for one slot. Beyond kMaxTokens, newer n-grams evict older ones.
constexpr int ngram_buckets(int max_length) {
  constexpr int kMaxTokens = 1 << 17;
  return window_start(max_length) == 0
             ? 0
             : 4 * static_cast<int>(std::bit_ceil<unsigned>(lesser(max_length, kMaxTokens)));
}

// Calls visit(length, bucket) for the indexed n-grams that end at `end`. A bucket holds 0, or an end plus 1.
HOST_DEVICE void for_each_ngram(DeviceSpan<std::uint32_t> table, DeviceSpan<Token> source, int end,
                                auto visit) {
  std::uint64_t hash = 0;
  for (int length = 1; length <= lesser(kMaxMatchLength, end + 1); ++length) {
    hash =
        (hash ^ hash >> 29 ^ static_cast<std::uint64_t>(source[end + 1 - length] + 1)) * 0x9e3779b97f4a7c15U;
    if (is_indexed_length(length)) visit(length, table[static_cast<int>(hash >> 40) & (table.size - 1)]);
  }
}

// Adds the n-grams that have left the window since the last call.
HOST_DEVICE void update_ngram_index(auto& team, const Sequences& sequences, int slot) {
  Sequence& sequence = sequences.slots[slot];
  const DeviceSpan<std::uint32_t> table = sequences.ngrams[slot];
  const int indexed = sequence.indexed;
  const auto add = [&](DeviceSpan<Token> source, int first, int end, std::uint32_t mark) {
    for (int at = first + team.rank(); at < end; at += team.size())
      for_each_ngram(table, source, at,
                     [&](int, std::uint32_t& bucket) { team.raise(&bucket, mark | (at + 1)); });
  };
  if (indexed < 0) {
    for (int i = team.rank(); i < table.size; i += team.size()) table[i] = 0;
    team.sync();
    add(sequences.predictions[slot], 0, window_start(sequence.predicted), kInPrediction);
  }
  add(sequences.tokens[slot], greater(indexed, 0), window_start(sequence.length), 0);
  team.sync();
  if (team.rank() == 0) sequence.indexed = window_start(sequence.length);
}

}  // namespace forerun
