#include "text/grammar_gbnf.h"

#include <pthread.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <future>
#include <ranges>

#include "base/fail.h"

namespace forerun {
namespace {

constexpr int kMaxRecursion = 1000;  // XGrammar's default limit would overflow the stack

// Compile time and memory are quadratic in the number of rules and in a rule's size.
constexpr int kMaxRules = 8192;
constexpr int kMaxRuleBytes = 128 << 10;

thread_local const std::stop_token* compile_stop = nullptr;

void throw_if_stopped() {
  if (compile_stop->stop_requested()) fail("the request was cancelled");
}

class Matcher final : public Constraint {
 public:
  explicit Matcher(const xgrammar::CompiledGrammar& grammar)
      : matcher_(grammar), mask_words_(xgrammar::GetBitmaskSize(grammar.GetTokenizerInfo().GetVocabSize())) {}

  bool accept(Token token) override { return !matcher_.IsTerminated() && matcher_.AcceptToken(token); }
  void rollback() override { matcher_.Rollback(1); }

  void fill_mask(std::span<std::uint32_t> mask) override {
    if (matcher_.IsTerminated()) return;
    auto size = static_cast<std::int64_t>(mask.size());
    DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &size, nullptr, 0};
    matcher_.FillNextTokenBitmask(&tensor);
  }

  bool is_closed() override {
    if (!matcher_.IsCompleted()) return false;
    std::vector<std::uint32_t> mask(mask_words_);
    fill_mask(mask);
    for (const Token end : matcher_.GetStopTokenIds()) mask[end / 32] &= ~(1U << end % 32);
    return std::ranges::count(mask, 0U) == mask_words_;
  }

 private:
  xgrammar::GrammarMatcher matcher_;
  int mask_words_;
};

// Runs the task on a thread with a 512 MiB stack, since XGrammar recurses along chains of rules without a
// limit. Only the part of the stack that is used takes memory.
template <class Result>
Result run_on_large_stack(std::packaged_task<Result()> task) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 512 << 20);
  pthread_t thread{};
  const auto run = [](void* given) -> void* {
    (*static_cast<decltype(task)*>(given))();
    return nullptr;
  };
  const int error = pthread_create(&thread, &attributes, run, &task);
  pthread_attr_destroy(&attributes);
  if (error != 0)
    throw std::system_error(error, std::generic_category(), "cannot start a thread for a grammar");
  pthread_join(thread, nullptr);
  return task.get_future().get();
}

void check_size(const xgrammar::Grammar& grammar) {
  const std::string text = grammar.ToString();
  int rules = 0;
  for (const auto rule : std::views::split(text, '\n')) {
    if (++rules > kMaxRules) fail("it makes more than {} rules; split it up", kMaxRules);
    if (std::ssize(rule) > kMaxRuleBytes)
      fail("one of its lists or texts is over {} bytes; shorten it", kMaxRuleBytes);
  }
}

}  // namespace

// XGrammar gets one thread, which leaves the cores to the model and lets ThrowIfStopped() cancel it. Its
// cache is off, because forerun::GrammarCompiler has one.
GbnfCompiler::GbnfCompiler(const std::vector<std::string>& token_bytes,
                           const std::vector<Token>& end_tokens) {
  xgrammar::SetMaxRecursionDepth(kMaxRecursion);
  compiler_ = std::make_shared<xgrammar::GrammarCompiler>(
      xgrammar::TokenizerInfo(token_bytes, xgrammar::VocabType::RAW, std::nullopt, end_tokens),
      /*max_threads=*/1, /*cache_enabled=*/false);
}

GbnfCompiler::Compiled GbnfCompiler::compile(const std::string& structural_tag,
                                             const std::stop_token& stop) const {
  const auto compile_here = [&]() -> Compiled {
    compile_stop = &stop;
    try {
      throw_if_stopped();
      const auto grammar = xgrammar::Grammar::FromStructuralTag(structural_tag);
      if (grammar.index() != 0)
        throw Error(std::visit([](const auto& error) { return error.what(); }, std::get<1>(grammar)));
      check_size(std::get<0>(grammar));
      const xgrammar::CompiledGrammar compiled = compiler_->CompileGrammar(std::get<0>(grammar));
      return {[compiled] { return std::make_unique<Matcher>(compiled); }, compiled.MemorySizeBytes()};
    } catch (const std::exception& error) {
      fail("the grammar cannot be used: {:.400}", error.what());
    }
  };
  return run_on_large_stack(std::packaged_task<Compiled()>(compile_here));
}

}  // namespace forerun

// XGrammar is built with XGRAMMAR_LOG_CUSTOMIZE, so it logs through these functions.
namespace xgrammar {

// NOLINTNEXTLINE(readability-identifier-naming)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw forerun::Error(message);
}

// NOLINTNEXTLINE(readability-identifier-naming)
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

// A patch in cmake/xgrammar.cmake calls this before each token mask is compiled.
// NOLINTNEXTLINE(readability-identifier-naming)
void ThrowIfStopped() { forerun::throw_if_stopped(); }

}  // namespace xgrammar
