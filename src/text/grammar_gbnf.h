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

// Compiles GBNF grammars with XGrammar, whose Earley parser takes left-recursive and ambiguous ones too.
// Threads may share one.
class GbnfCompiler {
 public:
  struct Compiled {
    ConstraintMaker make;
    std::size_t bytes;
  };

  GbnfCompiler(const std::vector<std::string>& token_bytes, const std::vector<Token>& end_tokens);

  // The grammar stands within one of XGrammar's structural tags.
  Compiled compile(const std::string& structural_tag, const std::stop_token& stop) const;

 private:
  std::shared_ptr<xgrammar::GrammarCompiler> compiler_;
};

}  // namespace forerun
