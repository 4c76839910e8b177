#include "text/chat/renderer.h"

#include <exception>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "io/blanks.h"
#include "io/fields.h"
#include "text/reply/harmony.h"

namespace forerun {
namespace {

// A sentinel appended to a final message that is to be continued. The rendered prompt is cut there.
constexpr std::string_view kSentinel = "FORERUN_GOES_ON_HERE";

std::string& final_content(Json& messages) { return messages.back()["content"].get_ref<std::string&>(); }

// The messages that the probes render.
Json probe_question() { return {{"role", "user"}, {"content", "Asked."}}; }

Json probe_call() {
  return Json::parse(R"({"role": "assistant", "content": "", "tool_calls": [{"id": "call00000",
      "type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}]})");
}

Json probe_result() {
  return {{"role", "tool"}, {"tool_call_id", "call00000"}, {"name", "probe"}, {"content", "Probed."}};
}

}  // namespace

ChatRenderer::ChatRenderer(ChatTemplate chat_template, std::shared_ptr<const Syntax> syntax,
                           const Tokenizer& tokenizer)
    : template_(std::move(chat_template)),
      syntax_(std::move(syntax)),
      controls_(tokenizer, template_, *syntax_) {
  Json variables{{"add_generation_prompt", true}};
  const auto probe = [&](int index) {
    if (!syntax_->is_harmony) system_support_[index] = probe_system_support(variables);
    result_support_[index] = probe_result_support(variables);
  };
  probe(0);
  variables["tools"] =
      Json::parse(R"([{"type": "function", "function": {"name": "probe", "description": "A tool.",
      "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}, "required": ["x"]}}}])");
  probe(1);
  if (template_.mentions("image")) image_in_results_ = probe_result_images(variables);
}

// Some templates silently drop tool results: all of them, or those that follow no call.
ChatRenderer::ResultSupport ChatRenderer::probe_result_support(const Json& variables) const {
  const Json question = probe_question();
  const Json call = probe_call();
  const auto shows_result = [&](std::vector<Json> before) {
    before.push_back(probe_result());
    Json messages = before;
    try {
      const std::string prompt = render_with_repairs(messages, variables, false);
      return prompt.find("Probed.") != std::string::npos && prompt.find(kResultHeading) == std::string::npos;
    } catch (const Error&) {
      return true;  // the probe is inconclusive
    }
  };
  if (!shows_result({question, call})) return ResultSupport::kNone;
  if (shows_result({question, {{"role", "assistant"}, {"content", "Said."}}}))
    return ResultSupport::kAnywhere;
  return shows_result({question, call, question}) ? ResultSupport::kAfterCall
                                                  : ResultSupport::kRightAfterCall;
}

// Gemma 4's and Mistral's templates drop the images of tool results. For such a template, returns what it
// writes for an image in a user message, so that a result can have that in its text.
std::optional<std::string> ChatRenderer::probe_result_images(const Json& variables) const {
  constexpr std::string_view kBefore = "Before.";
  const auto image_in = [&](Json messages) -> std::optional<std::string> {
    messages.back()["content"] = fmt::format("{}{}After.", kBefore, kImageMark);
    try {
      const std::string prompt = template_.render(messages, variables);
      const std::size_t start = prompt.find(kBefore);
      const std::size_t end = prompt.find("After.", start);
      if (end == std::string::npos) return std::nullopt;
      return prompt.substr(start + kBefore.size(), end - start - kBefore.size());
    } catch (const Error&) {
      return std::nullopt;
    }
  };
  std::optional<std::string> asked = image_in(Json::array({probe_question()}));
  if (!asked || trimmed(*asked).empty()) return std::nullopt;
  const std::string shown =
      image_in(Json::array({probe_question(), probe_call(), probe_result()})).value_or("");
  return shown.find(trimmed(*asked)) == std::string::npos ? asked : std::nullopt;
}

bool ChatRenderer::renders_tools(const Json& variables) const {
  try {
    template_.render(Json::array({probe_question()}), variables);
    return true;
  } catch (const Error&) {
    return false;
  }
}

// Some templates raise an error for a system message out of place, and others silently drop it.
SystemSupport ChatRenderer::probe_system_support(const Json& variables) const {
  const auto shows_all = [&](std::initializer_list<const char*> roles) {
    const auto text_of = [](std::size_t index) { return fmt::format("Probe{}.", index); };
    Json messages = Json::array();
    for (const char* role : roles)
      messages.push_back(Json{{"role", role}, {"content", text_of(messages.size())}});
    try {
      const std::string prompt = template_.render(messages, variables);
      for (std::size_t i = 0; i < messages.size(); ++i) {
        if (prompt.find(text_of(i)) == std::string::npos) return false;
      }
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  const auto support_of = [&](const char* role) {
    return SystemSupport{shows_all({role, "user"}), shows_all({"system", role, "user"}),
                         shows_all({"system", "user", "assistant", role, "user"})};
  };
  const bool mentions_developer = template_.mentions("developer");
  if (!shows_all({"user", "assistant", "user"}))
    return {.developer = mentions_developer};  // the probe is inconclusive
  SystemSupport support = support_of("system");
  const SystemSupport developers = support_of("developer");
  support.developer = mentions_developer && developers.first >= support.first &&
                      developers.repeated >= support.repeated && developers.late >= support.late;
  return support;
}

// If no repair helps, rethrows the error of the unrepaired conversation.
std::string ChatRenderer::render_with_repairs(Json& messages, const Json& variables, bool continues) const {
  std::exception_ptr first_error;
  for (std::span left = repairs();; left = left.subspan(1)) {
    if (continues) final_content(messages) += kSentinel;
    try {
      return template_.render(messages, variables);
    } catch (const Error&) {
      if (!first_error) first_error = std::current_exception();
    }
    if (continues) final_content(messages).resize(final_content(messages).size() - kSentinel.size());
    while (!left.empty() && !left[0](messages)) left = left.subspan(1);
    if (left.empty()) std::rethrow_exception(first_error);
  }
}

PromptText ChatRenderer::render(const Chat& chat, ReplyRules& rules, const Notify& notify,
                                const AddImage& add_image) const {
  const bool continues = chat.continue_final_message;
  Json messages = parse_json(chat.messages_json, "messages");
  normalize_messages(messages, notify, add_image);
  Json variables = parse_json(chat.variables_json, "the template's variables");
  if (!variables.is_object())
    fail("the template's variables are {}, but must be an object", quote(variables));
  variables.emplace("add_generation_prompt", !continues);
  const Fields given(variables, "");
  const bool has_tools = given.find("tools") != nullptr;
  place_system_messages(messages, system_support_[has_tools ? 1 : 0]);
  if (syntax_->is_harmony) harmony::adapt_conversation(messages, variables);
  if (syntax_->id_form == IdForm::kNamed) rules.earlier_calls = name_call_ids(messages);
  rules.syntax = syntax_;
  if (const Json* tools = given.find("tools")) rules.tools = read_tools(*tools);

  const ControlTokenMask mask(controls_, messages, variables, continues);
  const ResultSupport result_support = result_support_[has_tools ? 1 : 0];
  if (result_support != ResultSupport::kNone && result_support != ResultSupport::kAnywhere)
    write_stray_results_as_text(messages, result_support == ResultSupport::kAfterCall);
  if (!syntax_->writes_calls) write_calls_as_text(messages, syntax_->calls);
  if (result_support == ResultSupport::kNone) write_tools_as_text(messages);
  if (image_in_results_) write_result_images_as(messages, *image_in_results_);
  if (has_tools && variables["tools"].is_array() && !renders_tools(variables)) {
    Json completed = variables;
    complete_tools(completed["tools"]);
    if (renders_tools(completed)) variables = std::move(completed);
  }
  const std::string begun = continues ? final_content(messages) : "";
  std::string prompt;
  try {
    prompt = render_with_repairs(messages, variables, continues);
  } catch (const Error& error) {
    throw Error(mask.restore(error.what()).text);  // a template may quote a message
  }
  messages = variables = nullptr;  // free them early, as they may be large
  if (prompt.empty()) {
    fail(
        "the chat template is empty, or writes nothing for these messages; "
        "check chat_template.jinja or tokenizer_config.json, or use --raw or `prompt`");
  }
  if (continues) {
    if (prompt.rfind(kSentinel) == std::string::npos)
      fail("the chat template leaves out the final message, so it cannot be continued; end with the user's");
    prompt.erase(prompt.rfind(kSentinel));
  }
  rules.thinking = thinking_after(prompt, begun, *syntax_);
  return mask.restore(std::move(prompt));
}

}  // namespace forerun
