#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "forerun/token.h"

namespace forerun {

// Where one request's output stands in its grammar. If the grammar proves too complex, a call throws Error,
// and the constraint must not be used again.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // Changes nothing if the token may not follow.
  virtual bool accept(Token token) = 0;
  virtual void take_back() = 0;  // the last token
  // Sets a bit for each token that may follow, and clears the others.
  virtual void allow(std::span<std::uint32_t> mask) = 0;
  // Whether the text is whole, and nothing but an end token may follow.
  virtual bool is_closed() = 0;
};

// Starts an answer under a compiled grammar.
using ConstraintMaker = std::function<std::unique_ptr<Constraint>()>;

}  // namespace forerun
