#pragma once

#include <vector>

#include "forerun/token.h"
#include "text/bpe/hash_index.h"
#include "text/bpe/string_list.h"
#include "text/bpe/vocabulary.h"

namespace forerun::bpe {

// The BPE merges: ranked rules that each join two adjacent tokens into one.
class Merges {
 public:
  // `halves` lists each merge's left and right token, in order of rank.
  Merges(const StringList& halves, const Vocabulary& vocabulary);

  // Merges tokens[begin...] until no rule applies: lowest rank first, leftmost among equals. O(n log n).
  void apply(std::vector<Token>& tokens, size_t begin) const;

 private:
  struct Rule {
    Token left, right, joined;
  };

  int rank_of(Token left, Token right) const;  // or HashIndex::kAbsent

  std::vector<Rule> rules_;  // by rank
  HashIndex ranks_;
};

// tiktoken's BPE, which has no list of merges: any two adjacent tokens that together spell a third merge, and
// that token's id is the rank. Otherwise like Merges::apply().
void merge_by_id(const Vocabulary& vocabulary, std::vector<Token>& tokens, size_t begin);

}  // namespace forerun::bpe
