#pragma once

#include <functional>
#include <span>
#include <vector>

#include "forerun/token.h"

namespace forerun {

// Draft tokens that may continue a text. Wrong drafts cost only time.
struct Drafts {
  std::vector<Token> tokens;
  // Empty for a chain. For a tree: each draft's parent, as an earlier index, or -1 for the end of the text.
  std::vector<int> parents;
};

// A custom drafter. `text` is a request's prompt and output so far. Drafts beyond `max_drafts` are dropped.
// It is called inside Engine::step(), and must not use the engine.
using DraftFunction = std::function<Drafts(std::span<const Token> text, int max_drafts)>;

}  // namespace forerun
