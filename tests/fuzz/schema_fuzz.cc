// The input is a line with a JSON schema, and then a text to match against it in each ArgumentStyle.
#include <nlohmann/json.hpp>

#include "harness.h"
#include "text/json_schema/compiler.h"
#include "text/utf8.h"

namespace forerun::fuzz {
namespace {

void run(std::string_view input) {
  using automaton::Alphabet;
  const std::string_view line = input.substr(0, input.find('\n'));
  const Json schema = try_parse_json(line);
  if (schema.is_discarded()) return;
  for (const CallForm& form : {hermes_form(), gemma_form(), qwen_xml_form(), python_form()}) {
    const ArgumentStyle::Kind style = form.style.kind;
    automaton::Expressions expressions;
    expressions.set_budget(200'000);
    Alphabet utf8(expressions, Alphabet::Encoding::kUtf8);
    Alphabet json(expressions, Alphabet::Encoding::kJsonString);
    using json_schema::Subject;
    const Subject subject = style == ArgumentStyle::Kind::kJson   ? Subject::kAnswer
                            : style == ArgumentStyle::Kind::kTags ? Subject::kStrictArguments
                                                                  : Subject::kLooseArguments;
    json_schema::Gaps gaps;
    accepts([&] {
      automaton::Expr state = json_schema::compile(schema, form, subject, utf8, json, gaps);
      const std::string_view text = input.substr(std::min(line.size() + 1, input.size()));
      for (const char byte : text) {
        expressions.within_horizon(state, 4);
        state = expressions.derive(state, static_cast<unsigned char>(byte));
      }
      if (style == ArgumentStyle::Kind::kJson && expressions.is_nullable(state))
        FORERUN_CHECK(is_valid_utf8(text));
    });
  }
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
