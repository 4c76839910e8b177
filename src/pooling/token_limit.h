#pragma once

#include <cstdint>
#include <optional>

#include "base/fail.h"

namespace forerun {

// The most tokens of one input, and whether a longer one may be truncated.
class TokenLimit {
 public:
  TokenLimit(std::optional<int> truncate_to, int max_length)
      : truncates_(truncate_to),
        most_(truncate_to.value_or(-1) == -1 ? max_length : truncate_to.value_or(-1)) {
    if (most_ < 1 || most_ > max_length)
      fail("truncate_prompt_tokens is {}, but must be from 1 to {}, or -1 for that limit", most_, max_length);
  }

  // How many of a text's tokens keep() needs to see. An error counts all of them.
  std::size_t enough() const { return truncates_ ? static_cast<std::size_t>(most_) + 1 : SIZE_MAX; }

  // How many of `cuttable` tokens stay, beside `fixed` others.
  std::size_t keep(std::size_t cuttable, std::size_t fixed) const {
    if (cuttable + fixed <= static_cast<std::size_t>(most_)) return cuttable;
    if (!truncates_)
      throw PromptTooLong(
          fmt::format("the input has {} tokens, and the model's limit is {}; split it, or set "
                      "truncate_prompt_tokens to -1 to drop its end",
                      cuttable + fixed, most_));
    if (fixed >= static_cast<std::size_t>(most_))
      throw PromptTooLong(
          fmt::format("the limit is {} tokens, but the prompt around the text already takes {}; raise "
                      "truncate_prompt_tokens, or shorten the query",
                      most_, fixed));
    return most_ - fixed;
  }

 private:
  bool truncates_;
  int most_;
};

}  // namespace forerun
