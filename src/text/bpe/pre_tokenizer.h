#pragma once

#include <functional>
#include <vector>

#include "text/bpe/piece.h"
#include "text/bpe/spec.h"

namespace forerun::bpe {

// The "pre_tokenizer" of tokenizer.json: cuts text into words, which no merge crosses.
class PreTokenizer {
 public:
  using Step = std::function<void(Piece, const PieceSink&)>;

  explicit PreTokenizer(const Spec& spec);

  // Passes on the words in order. None is empty.
  void split(Piece piece, const PieceSink& on_word) const;

 private:
  void add(const Spec& spec);
  void add_byte_level(const Spec& spec);
  void add_metaspace(const Spec& spec);
  // `room` is the bytes that the steps may still emit in all, which bounds how far the text can grow.
  void run(size_t step, Piece piece, size_t& room, const PieceSink& on_word) const;

  std::vector<Step> steps_;
};

}  // namespace forerun::bpe
