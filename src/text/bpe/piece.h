#pragma once

#include <functional>
#include <string_view>

namespace forerun::bpe {

// A span of the input as it passes through the normalizer and the pre-tokenizer. Valid UTF-8.
struct Piece {
  std::string_view text;
  bool starts_input;  // whether it starts the whole input, for Metaspace's prepend_scheme "first"

  // `part` must be a view into `text`.
  Piece narrowed_to(std::string_view part) const {
    return {part, starts_input && part.data() == text.data()};
  }
};

// The piece's text lives only as long as the call.
using PieceSink = std::function<void(Piece)>;

}  // namespace forerun::bpe
