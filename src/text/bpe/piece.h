#pragma once

#include <functional>
#include <string_view>

namespace forerun::bpe {

// A stretch of the input on its way to becoming words. Valid UTF-8.
struct Piece {
  std::string_view text;
  bool starts_input;  // Metaspace can treat that piece differently

  // `part` must be a view into `text`.
  Piece narrowed_to(std::string_view part) const {
    return {part, starts_input && part.data() == text.data()};
  }
};

// The piece's text lives only as long as the call.
using PieceSink = std::function<void(Piece)>;

}  // namespace forerun::bpe
