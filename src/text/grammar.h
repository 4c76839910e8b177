#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "text/constraint.h"

namespace xgrammar {
class GrammarCompiler;
}

namespace forerun {

// Starts an answer under a compiled grammar.
using ConstraintMaker = std::function<std::unique_ptr<Constraint>()>;

// Compiles grammars for one vocabulary with XGrammar, and keeps the recent ones. Threads may share one.
class GrammarCompiler {
 public:
  // A token without bytes is never allowed, unless it is an end token.
  GrammarCompiler(const std::vector<std::string>& token_bytes, std::vector<Token> end_tokens);

  // Adds to `gaps` what the result does not enforce.
  ConstraintMaker compile(const std::string& structural_tag, std::vector<std::string>& gaps) const;

 private:
  std::shared_ptr<xgrammar::GrammarCompiler> compiler_;
};

}  // namespace forerun
