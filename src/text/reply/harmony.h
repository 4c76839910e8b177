#pragma once

#include <memory>
#include <string_view>

#include "text/reply/syntax.h"

// The form of gpt-oss. An answer is a series of messages, and the prompt ends within the first one's header:
// <|start|>assistant<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...
namespace forerun::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::string_view kReturn = "<|return|>";
inline constexpr std::string_view kCall = "<|call|>";
inline constexpr std::string_view kBreaks[] = {kStart, kChannel, kEnd, kReturn, kCall};  // no body has these

inline constexpr std::string_view kAnalysis = "<|channel|>analysis<|message|>";
inline constexpr std::string_view kFinal = "<|channel|>final<|message|>";
inline constexpr std::string_view kToFunction = "to=functions.";

std::unique_ptr<ReplyParser> parse(const ReplyRules& rules);
Json answer_format(const ReplyRules& rules, const Demands& demands);
// These take messages that normalize_messages() has checked. The first gives each call a message of its own,
// followed by its result.
void separate_calls(Json& messages);
void adapt_conversation(Json& messages, Json& variables);

}  // namespace forerun::harmony
