#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/bpe/piece.h"
#include "text/bpe/spec.h"

namespace forerun::bpe {

// The "normalizer" of tokenizer.json: rewrites text before it is split.
class Normalizer {
 public:
  // May return a view into its input, or into `storage`, which starts empty.
  using Step = std::function<Piece(Piece, std::string& storage)>;

  // `lowers_case` puts a Lowercase step first.
  explicit Normalizer(const Spec& spec, bool lowers_case = false);

  // The result is a view into `piece` or into `storage`.
  Piece apply(Piece piece, std::string& storage) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace forerun::bpe
