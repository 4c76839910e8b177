#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "text/reply/call_reader.h"
#include "text/reply/parser.h"

namespace forerun {

struct Demands;

// Granite 3.1 is told to write its own mark, and starts its answer with this one.
inline constexpr std::string_view kCallOpen = "<tool_call>";

// For the forms that set reasoning and calls between tags, within one text.
std::unique_ptr<ReplyParser> parse_tagged(const ReplyRules& rules);
Json tagged_format(const ReplyRules& rules, const Demands& demands);

// All that sets one form apart.
struct Syntax {
  // How a grammar spells a call.
  struct Spelling {
    std::string_view before_name = R"({"name": )";
    std::string_view after_name = R"(, "arguments": )";
    std::string_view end = "}";
    std::string_view style = "json";  // XGrammar's, of the arguments
    std::string_view separator = "\n";
  };

  ToolForm form;
  std::vector<std::string_view> signs;  // its templates mention them all
  std::string_view think_open = "<think>";
  std::string_view think_close = "</think>";
  std::string_view call_open;  // empty where a call is the whole answer
  std::string_view call_close = "</tool_call>";
  // Between those two, a call is JSON, or this lead and what the reader takes.
  std::string_view call_lead = "<function=";
  std::unique_ptr<CallReader> (*read_call)(const ReplyRules&, bool has_mark) = read_xml_call;
  Spelling spelling;
  std::vector<std::string_view> more_marks;  // tokens other than the four tags that a parser must see
  std::vector<std::string_view> ends;        // tokens that end an answer, whatever the model's files say
  std::unique_ptr<ReplyParser> (*parse)(const ReplyRules&) = parse_tagged;
  Json (*format)(const ReplyRules&, const Demands&) = tagged_format;
  void (*adapt)(Json& messages, Json& variables) = nullptr;  // to what its templates can show

  std::vector<std::string_view> marks() const;
};

const Syntax& syntax_of(ToolForm form);
const Syntax& syntax_of(const ChatTemplate& chat_template);

}  // namespace forerun
