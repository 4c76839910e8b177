#include "text/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/thread_pool.h"

namespace forerun {
namespace {

constexpr std::int64_t kCacheBytes = 256 << 20;
constexpr int kMaxRecursion = 1000;  // XGrammar's own limit outruns the stack

thread_local std::vector<std::string>* heard_gaps = nullptr;

class Matcher final : public Constraint {
 public:
  explicit Matcher(const xgrammar::CompiledGrammar& grammar)
      : matcher_(grammar), words_(xgrammar::GetBitmaskSize(grammar.GetTokenizerInfo().GetVocabSize())) {}

  bool accept(Token token) override { return !matcher_.IsTerminated() && matcher_.AcceptToken(token); }
  void take_back() override { matcher_.Rollback(1); }

  void allow(std::span<std::uint32_t> mask) override {
    if (matcher_.IsTerminated()) return;
    auto size = static_cast<std::int64_t>(mask.size());
    DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &size, nullptr, 0};
    matcher_.FillNextTokenBitmask(&tensor);
  }

  bool is_closed() override {
    if (!matcher_.IsCompleted()) return false;
    std::vector<std::uint32_t> mask(words_);
    allow(mask);
    for (const Token end : matcher_.GetStopTokenIds()) mask[end / 32] &= ~(1U << end % 32);
    return std::ranges::count(mask, 0U) == words_;
  }

 private:
  xgrammar::GrammarMatcher matcher_;
  int words_;
};

}  // namespace

GrammarCompiler::GrammarCompiler(const std::vector<std::string>& token_bytes, std::vector<Token> end_tokens) {
  std::erase_if(end_tokens, [&](Token token) { return token < 0 || token >= std::ssize(token_bytes); });
  if (end_tokens.empty())
    fail("a grammar needs an end token, and the model names none; set eos_token_id in its config");
  xgrammar::SetMaxRecursionDepth(kMaxRecursion);
  compiler_ = std::make_shared<xgrammar::GrammarCompiler>(
      xgrammar::TokenizerInfo(token_bytes, xgrammar::VocabType::RAW, std::nullopt, end_tokens),
      std::min(usable_cores(), 8), true, kCacheBytes);
}

ConstraintMaker GrammarCompiler::compile(const std::string& structural_tag,
                                         std::vector<std::string>& gaps) const {
  std::string problem;
  heard_gaps = &gaps;
  try {
    // Unlike the compiled grammar, this is not cached, so it tells of gaps every time.
    const auto grammar = xgrammar::Grammar::FromStructuralTag(structural_tag);
    heard_gaps = nullptr;
    if (const auto* good = std::get_if<xgrammar::Grammar>(&grammar))
      return [compiled = compiler_->CompileGrammar(*good)] { return std::make_unique<Matcher>(compiled); };
    problem = std::visit([](const auto& error) { return error.what(); }, std::get<1>(grammar));
  } catch (const std::exception& error) {
    heard_gaps = nullptr;
    problem = error.what();
  }
  fail("the grammar or schema cannot be used: {:.400}", problem);
}

}  // namespace forerun

// XGrammar is built to report through these.
namespace xgrammar {

// NOLINTNEXTLINE(readability-identifier-naming)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw forerun::Error(message);
}

// NOLINTNEXTLINE(readability-identifier-naming)
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  if (forerun::heard_gaps != nullptr) forerun::heard_gaps->push_back(message);
}

}  // namespace xgrammar
