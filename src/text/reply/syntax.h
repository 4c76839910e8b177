#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "text/json_schema/notation.h"
#include "text/reply/call_reader.h"
#include "text/reply/parser.h"

namespace forerun {

struct ReplySpec;

// The most common opening tag. Granite 3.1 starts its answer with it too, though prompted with <|tool_call|>.
inline constexpr std::string_view kCallOpen = "<tool_call>";

// The parser and the format for every ToolForm but Harmony: reasoning and calls lie between tags in one text.
std::unique_ptr<ReplyParser> parse_tagged(const ReplyRules& rules);
Json tagged_format(const ReplyRules& rules, const ReplySpec& spec);

// The tags, the parser and the grammar of one ToolForm.
struct Syntax {
  // How constrained decoding writes a call.
  struct Spelling {
    std::string_view before_name = R"({"name": )";
    std::string_view after_name = R"(, "arguments": )";
    std::string_view end = "}";
    json_schema::Style style = json_schema::Style::kJson;  // of the arguments
    std::string_view separator = "\n";
  };

  ToolForm form;
  std::vector<std::string_view> signs;  // a chat template of this form contains all these strings
  std::string_view think_open = "<think>";
  std::string_view think_close = "</think>";
  std::string_view call_open;  // empty where a call is the whole answer
  std::string_view call_close = "</tool_call>";
  // Between call_open and call_close, a call is either JSON, or call_lead and then what read_call parses.
  std::string_view call_lead = "<function=";
  std::unique_ptr<CallReader> (*read_call)(const ReplyRules&, bool has_open_tag) = read_xml_call;
  Spelling spelling;
  std::vector<std::string_view> more_marks;  // tokens other than the four tags that a parser must see
  std::vector<std::string_view> ends;        // tokens that end an answer, whatever the model's files say
  std::unique_ptr<ReplyParser> (*parse)(const ReplyRules&) = parse_tagged;
  Json (*format)(const ReplyRules&, const ReplySpec&) = tagged_format;
  void (*adapt)(Json& messages, Json& variables) = nullptr;  // rewrites a chat for this form's templates

  std::vector<std::string_view> marks() const;  // the four tags and more_marks
};

const Syntax& syntax_of(ToolForm form);
const Syntax& syntax_of(const ChatTemplate& chat_template);

}  // namespace forerun
