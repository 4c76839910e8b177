#pragma once

#include <array>

#include "base/notices.h"
#include "forerun/request.h"
#include "text/chat/control_tokens.h"
#include "text/chat/messages.h"
#include "text/chat/rearrange.h"
#include "text/chat_template.h"
#include "text/reply/rules.h"

namespace forerun {

// Renders any conversation as a model's prompt, repairing those that its chat template would refuse. An
// ordinary conversation gets exactly the prompt that transformers gives, unless the template drops its calls.
// Thread-safe.
class ChatRenderer {
 public:
  ChatRenderer(ChatTemplate chat_template, std::shared_ptr<const Syntax> syntax, const Tokenizer& tokenizer);

  // Also fills in `rules`, which say how to parse the answer.
  PromptText render(const Chat& chat, ReplyRules& rules, const Notify& notify,
                    const AddImage& add_image = {}) const;

 private:
  enum class ResultSupport { kAnywhere, kAfterCall, kRightAfterCall, kNone };

  ResultSupport probe_result_support(const Json& variables) const;
  std::optional<std::string> probe_result_images(const Json& variables) const;
  bool renders_tools(const Json& variables) const;
  SystemSupport probe_system_support(const Json& variables) const;
  std::string render_with_repairs(Json& messages, const Json& variables, bool continues) const;

  ChatTemplate template_;
  std::shared_ptr<const Syntax> syntax_;
  ControlTokens controls_;
  std::array<SystemSupport, 2> system_support_;    // without tools, and with them
  std::array<ResultSupport, 2> result_support_{};  // without tools, and with them
  std::optional<std::string> image_in_results_;    // see probe_result_images()
};

}  // namespace forerun
