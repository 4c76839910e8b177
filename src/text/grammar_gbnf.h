#pragma once

#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "text/constraint.h"

namespace xgrammar {
class GrammarCompiler;
}

namespace forerun {

// Compiles GBNF with XGrammar, whose Earley parser handles left recursion and ambiguity. Thread-safe.
class GbnfCompiler {
 public:
  struct Compiled {
    ConstraintMaker make;
    std::size_t bytes;
  };

  GbnfCompiler(const std::vector<std::string>& token_bytes, const std::vector<Token>& end_tokens);

  // `structural_tag` is the JSON of an XGrammar structural tag that contains the grammar.
  Compiled compile(const std::string& structural_tag, const std::stop_token& stop) const;

 private:
  std::shared_ptr<xgrammar::GrammarCompiler> compiler_;
};

}  // namespace forerun
