#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "forerun/token.h"

namespace forerun {

// The state of one request's output in its grammar. If the grammar proves too complex, a call throws Error,
// and the constraint must not be used again.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // Advances by `token`. Returns false and changes nothing if the token is not allowed.
  virtual bool accept(Token token) = 0;
  virtual void rollback() = 0;  // undoes the last accepted token
  // Sets a bit for each token that may follow, and clears the others.
  virtual void fill_mask(std::span<std::uint32_t> mask) = 0;
  // Whether the output is complete, so that only an EOS token may follow.
  virtual bool is_closed() = 0;
};

// Makes a fresh Constraint for a compiled grammar.
using ConstraintMaker = std::function<std::unique_ptr<Constraint>()>;

}  // namespace forerun
