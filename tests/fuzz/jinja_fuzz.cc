// The input is a chat template, which renders a small conversation.
#include "harness.h"
#include "text/jinja/parser.h"
#include "text/jinja/renderer.h"
#include "text/utf8.h"

namespace forerun::fuzz {
namespace {

using jinja::Dict;
using jinja::List;

Dict conversation() {
  const Dict arguments = {{"city", "Zürich"},
                          {"days", int64_t{3}},
                          {"margin", 0.5},
                          {"id", {"18446744073709551615", jinja::Kind::kHugeInt}}};
  const Dict call = {{"type", "function"}, {"function", Dict{{"name", "weather"}, {"arguments", arguments}}}};
  const List messages = {Dict{{"role", "system"}, {"content", " Be <brief>.\n"}},
                         Dict{{"role", "user"}, {"content", "ΟΔΟΣ ß İ 😀, 12?"}},
                         Dict{{"role", "assistant"}, {"content", {}}, {"tool_calls", List(1, call)}}};
  return {{"messages", messages},
          {"tools", List(1, call)},
          {"bos_token", "<s>"},
          {"add_generation_prompt", true}};
}

void run(std::string_view input) {
  static const Dict variables = conversation();
  accepts([&] { FORERUN_CHECK(is_valid_utf8(jinja::render(jinja::parse(input), variables))); });
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
