#pragma once

#include <functional>
#include <span>
#include <vector>

#include "forerun/token.h"

namespace forerun {

// Guesses at how a text goes on. Wrong ones cost only time.
struct Drafts {
  std::vector<Token> tokens;
  // Empty for a chain. For a tree: the index of the earlier draft that each follows, or -1 if it follows the
  // text.
  std::vector<int> parents;
};

// Gets a request's prompt and output so far. Drafts after the first `max_drafts` are dropped. It is called
// inside Engine::step(), and must not use the engine.
using DraftFunction = std::function<Drafts(std::span<const Token> text, int max_drafts)>;

}  // namespace forerun
