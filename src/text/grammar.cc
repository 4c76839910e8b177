#include "text/grammar.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "text/automaton/token_automaton.h"
#include "text/either_constraint.h"
#include "text/reply/structure_compiler.h"

namespace forerun {
namespace {

constexpr std::size_t kMaxCachedGrammars = 256;
// Half of what one automaton may grow to, so a new request never inherits one that is nearly full.
constexpr std::size_t kMaxCachedBytes = 128 << 20;

}  // namespace

GrammarCompiler::GrammarCompiler(const std::vector<std::string>& token_bytes, std::vector<Token> end_tokens) {
  std::erase_if(end_tokens, [&](Token token) { return token < 0 || token >= std::ssize(token_bytes); });
  if (end_tokens.empty())
    fail("a grammar needs an end token, and the model names none; set eos_token_id in its config");
  vocabulary_ = std::make_shared<automaton::Vocabulary>(token_bytes, std::move(end_tokens));
}

ConstraintMaker GrammarCompiler::compile(const ReplyStructure& structure, std::vector<std::string>& notices,
                                         const std::stop_token& stop) const {
  const std::string key = structure.key();
  std::unique_lock lock(mutex_);
  std::size_t bytes = 0;
  for (const auto& [cached_key, compiled] : cache_) bytes += cached_key.size() + compiled.bytes();
  if (bytes > kMaxCachedBytes || cache_.size() > kMaxCachedGrammars) cache_.clear();
  auto found = cache_.find(key);
  if (found == cache_.end()) {
    lock.unlock();
    Compiled compiled = compile_uncached(structure, stop);
    lock.lock();
    found = cache_.emplace(key, std::move(compiled)).first;
  }
  notices.insert(notices.end(), found->second.notices.begin(), found->second.notices.end());
  return found->second.make;
}

GrammarCompiler::Compiled GrammarCompiler::compile_uncached(const ReplyStructure& structure,
                                                            const std::stop_token& stop) const {
  Compiled result;
  auto expressions = std::make_unique<automaton::Expressions>();
  const automaton::Expr start = compile_structure(structure, *expressions, result.notices, stop);
  const auto dfa = std::make_shared<automaton::TokenAutomaton>(std::move(expressions), vocabulary_);
  result.make = [dfa, start] { return automaton::start_constraint(dfa, start); };
  result.bytes = [dfa] { return dfa->memory_bytes(); };
  if (structure.gbnf_tag.empty()) return result;

  // With GBNF content, XGrammar matches the content, and the automaton matches only tool calls, if any.
  const GbnfCompiler::Compiled content = gbnf().compile(structure.gbnf_tag, stop);
  result.bytes = [dfa, bytes = content.bytes] { return dfa->memory_bytes() + bytes; };
  result.make = [calls = result.make, make = content.make] { return either_constraint(calls(), make()); };
  if (start == automaton::kNothing) result.make = content.make;
  return result;
}

const GbnfCompiler& GrammarCompiler::gbnf() const {
  const std::scoped_lock lock(gbnf_mutex_);
  return gbnf_ ? *gbnf_ : gbnf_.emplace(vocabulary_->bytes, vocabulary_->end_tokens);
}

}  // namespace forerun
