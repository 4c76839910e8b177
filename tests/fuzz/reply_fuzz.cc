// The input is a byte that chooses the rules, and then an answer with reasoning and tool calls. A line of
// three dashes may follow, and then a template's text for the probe calls, from which the form is derived.
#include <nlohmann/json.hpp>

#include "harness.h"
#include "text/derive/call_marks.h"
#include "text/reply/parser.h"
#include "text/utf8.h"

namespace forerun::fuzz {
namespace {

void run(std::string_view input) {
  static const std::vector<Tool> tools =
      read_tools(Json::parse(R"([{"name": "look"}, {"name": "edit", "parameters":
      {"properties": {"code": {"type": "string"}, "line": {"type": ["integer", "null"]}, "tags": {"type": "array"}}}}])"));
  if (input.empty() || !is_valid_utf8(input.substr(1))) return;
  const auto choice = static_cast<unsigned char>(input[0]);
  constexpr int kForms = static_cast<int>(ToolForm::kHarmony) + 1;
  ReplyRules rules{static_cast<Thinking>(choice / kForms % 3),
                   syntax_of(static_cast<ToolForm>(choice % kForms)), tools};
  constexpr std::string_view kDashes = "\n---\n";
  if (const std::size_t end = input.find(kDashes, 1); end != std::string_view::npos) {
    if (const std::optional<CallForm> form = derive_call_form(input.substr(end + kDashes.size())))
      rules.syntax = std::make_shared<const Syntax>(Syntax{.calls = *form});
    input = input.substr(0, end);
  }
  const auto parser = parse_reply(rules);
  ReplyParts whole;
  for (std::size_t at = 1, size = 1; at < input.size(); at += size) {
    for (size = 1; at + size < input.size() && (input[at + size] & 0xC0) == 0x80;) ++size;
    ReplyParts parts;
    parser->push(input.substr(at, size), parts);
    for (const ReplyPart& part : parts) {
      FORERUN_CHECK(is_valid_utf8(part.text));  // it goes out as a JSON string
      add_part(whole, part.kind, part.text);
    }
  }
  parser->flush(input.size() % 2 == 0 ? Ending::kByModel : Ending::kCut, whole);
  for (std::size_t i = 0; i < whole.size(); ++i) {
    if (whole[i].kind != ReplyPart::Kind::kArguments) continue;
    FORERUN_CHECK(i > 0 && whole[i - 1].kind == ReplyPart::Kind::kCall);
    FORERUN_CHECK((parser->is_in_call() && i + 1 == whole.size()) || Json::accept(whole[i].text));
  }
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
