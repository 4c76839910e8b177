#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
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
  struct Compiled {
    ConstraintMaker make;
    std::vector<std::string> gaps;
    std::size_t bytes;
  };

  Compiled compile_afresh(const std::string& structural_tag) const;

  std::shared_ptr<xgrammar::GrammarCompiler> compiler_;
  // Even with XGrammar's cache, a known grammar takes a millisecond, which is a round on a GPU.
  mutable std::mutex mutex_;
  mutable std::map<std::string, Compiled> known_;
  mutable std::size_t known_bytes_ = 0;
};

}  // namespace forerun
