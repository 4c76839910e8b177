// The input is a request's body. Its parser must agree with nlohmann's, and its messages must reach the
// prompt with no control token but the template's.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "harness.h"
#include "io/link_rules.h"
#include "io/request_json.h"
#include "text/chat/content.h"
#include "text/chat/renderer.h"
#include "text/derive/derive_syntax.h"

namespace forerun::fuzz {
namespace {

// This template writes "<s>" once, and concatenates client texts, which could join to form a second one.
constexpr const char* kTemplate =
    "<s>{{ tools | tojson }}{% for m in messages %}{{ raise_exception('late') if m.role == 'system' and not "
    "loop.first }}{{ m.content | trim }}{{ m.reasoning_content }}{% for c in m.tool_calls %}{% for key, "
    "value in "
    "c.function.arguments | items %}{{ key }}{{ value }}{% endfor %}{% endfor %}{% endfor %}";

void render(const Json& body) {
  static const Tokenizer tokenizer(std::filesystem::path(__FILE__).parent_path() /
                                   "seeds/tokenizer/metaspace.json");
  static const Folder no_files("request");
  static const std::optional<ChatTemplate> chat_template = ChatTemplate::load(no_files.path(), kTemplate);
  if (!chat_template) std::abort();
  static const ChatRenderer renderer(*chat_template, derive_syntax(*chat_template, {}), tokenizer);
  const Chat chat{dump_json(body.value("messages", Json())),
                  dump_json({{"tools", body.value("tools", Json())}})};
  ReplyRules rules;
  const PromptText prompt = renderer.render(chat, rules, [](const std::string&) {});
  const std::vector<Token> tokens = tokenizer.encode(prompt.text, false, prompt.plain_offsets);
  FORERUN_CHECK(std::ranges::count(tokens, tokenizer.find("<s>").value_or(-1)) == 1);

  // The server chooses a request's workers by any_image_source(), so that must see every download.
  renderer.render(
      chat, rules, [](const std::string&) {},
      [&](const std::optional<std::string>& file) {
        FORERUN_CHECK(!is_web_link(file.value_or("")) || any_image_source(body, is_web_link));
      });
}

void run(std::string_view input) {
  Json body;
  if (!accepts([&] { body = parse_request(std::string(input), "the body"); })) return;
  unpack_token_ids(body);
  const Json expected = Json::parse(input, nullptr, false);  // nlohmann refuses lone surrogates
  FORERUN_CHECK(expected.is_discarded() || body == expected);
  if (body.is_object()) accepts([&] { render(body); });
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
