#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "text/constraint.h"
#include "text/grammar_gbnf.h"

namespace forerun {

namespace automaton {
struct Vocabulary;
}
struct ReplyStructure;

// Compiles requests' schemas, regexes and grammars for one vocabulary, and caches recent ones. Thread-safe.
class GrammarCompiler {
 public:
  // A token without bytes is never allowed, unless it is an EOS token.
  GrammarCompiler(const std::vector<std::string>& token_bytes, std::vector<Token> end_tokens);

  // Adds to `notices` what the result does not enforce. Throws Error soon after a stop is requested.
  ConstraintMaker compile(const ReplyStructure& structure, std::vector<std::string>& notices,
                          const std::stop_token& stop) const;

 private:
  struct Compiled {
    ConstraintMaker make;
    std::vector<std::string> notices;
    std::function<std::size_t()> bytes;  // an automaton grows as it is used
  };

  Compiled compile_uncached(const ReplyStructure& structure, const std::stop_token& stop) const;
  const GbnfCompiler& gbnf() const;

  std::shared_ptr<const automaton::Vocabulary> vocabulary_;
  mutable std::mutex gbnf_mutex_;
  mutable std::optional<GbnfCompiler> gbnf_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Compiled> cache_;
};

}  // namespace forerun
