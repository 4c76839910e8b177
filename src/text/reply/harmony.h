#pragma once

#include <memory>
#include <string_view>

#include "text/reply/parser.h"

// Harmony, gpt-oss's format. An answer is a series of messages; the prompt ends in the first one's header:
// <|start|>assistant<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...
namespace forerun::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::string_view kReturn = "<|return|>";
inline constexpr std::string_view kCall = "<|call|>";
inline constexpr std::string_view kBreaks[] = {kStart, kChannel, kEnd, kReturn, kCall};  // these end a body

inline constexpr std::string_view kAnalysis = "<|channel|>analysis<|message|>";
inline constexpr std::string_view kFinal = "<|channel|>final<|message|>";
inline constexpr std::string_view kToFunction = "to=functions.";

std::unique_ptr<ReplyParser> parse(const ReplyRules& rules);
// Gives each tool call its own message, followed by its result. Returns whether that added any message.
bool separate_calls(Json& messages);
// Rewrites a conversation as gpt-oss's template needs it. The messages must have passed normalize_messages().
void adapt_conversation(Json& messages, Json& variables);

}  // namespace forerun::harmony
