#include "text/bpe/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>
#include <new>

#include "base/fail.h"
#include "text/bpe/characters.h"
#include "text/bpe/regex_dialect.h"

namespace forerun::bpe {
namespace {

std::string describe(int error) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

std::shared_ptr<pcre2_code> compile(std::string_view expression) {
  const std::string rewritten = "(*LF)" + oniguruma_to_pcre2(expression);
  int error = 0;
  size_t offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(rewritten.data()), rewritten.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr);
  if (!code) fail("cannot compile the regular expression {}: {}", expression, describe(error));
  // Where a system forbids executable memory this fails, and the interpreter finds the same matches.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return {code, pcre2_code_free};
}

std::optional<Pattern::Match> search(const pcre2_code* code, std::string_view text, size_t from) {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw std::bad_alloc();
  // Checking the UTF-8 on every search would make a pass over the text quadratic.
  const auto run = [&](uint32_t options) {
    return pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK, match.get(), nullptr);
  };
  int result = run(0);
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = run(PCRE2_NO_JIT);  // backtracks on the heap
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) fail("the tokenizer's regular expression gave up on the text: {}", describe(result));
  const size_t* bounds = pcre2_get_ovector_pointer(match.get());
  return Pattern::Match{bounds[0], bounds[1]};
}

}  // namespace

Pattern Pattern::literal(std::string text) {
  return Pattern([wanted = std::move(text)](std::string_view text, size_t from) -> std::optional<Match> {
    const size_t begin = text.find(wanted, from);
    if (begin == std::string_view::npos) return std::nullopt;
    return Match{begin, begin + wanted.size()};
  });
}

Pattern Pattern::regex(std::string_view oniguruma_expression) {
  return Pattern([code = compile(oniguruma_expression)](std::string_view text, size_t from) {
    return search(code.get(), text, from);
  });
}

Pattern Pattern::character_class(bool (*contains)(char32_t)) {
  return Pattern([contains](std::string_view text, size_t from) -> std::optional<Match> {
    while (from < text.size()) {
      const auto [code, size] = character_at(text, from);
      if (contains(code)) return Match{from, from + size};
      from += size;
    }
    return std::nullopt;
  });
}

Pattern Pattern::from(const Spec& spec) {
  if (spec["String"]) return literal(spec["String"].text());
  if (spec["Regex"]) return regex(spec["Regex"].text());
  spec.refuse("it needs a String or a Regex");
}

void Pattern::partition(std::string_view text, const Visitor& visit) const {
  if (text.empty()) return;
  size_t done = 0;
  bool matched = false;
  for (size_t from = 0; const std::optional<Match> match = search_(text, from);) {
    // An empty match that touches the previous match does not count.
    if (matched && match->end == done) {
      if (from == text.size()) break;
      from += character_at(text, from).size;
      continue;
    }
    if (match->begin > done) visit(text.substr(done, match->begin - done), false);
    visit(text.substr(match->begin, match->end - match->begin), true);
    from = done = match->end;
    matched = true;
  }
  if (done < text.size()) visit(text.substr(done), false);
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  partition(text, [&](std::string_view part, bool is_match) { result += is_match ? replacement : part; });
  return result;
}

}  // namespace forerun::bpe
