#include "text/chat/control_tokens.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "text/bpe/characters.h"
#include "text/chat/content.h"
#include "text/utf8.h"

namespace forerun {
namespace {

// The stand-ins are Yi syllables: caseless letters that no Jinja filter strips or changes, except as \uXXXX.
constexpr char32_t kFirstStandIn = 0xA000;
constexpr int kStandIns = 1165;
constexpr char kStandInLead = '\xEA';  // the first byte of every stand-in in UTF-8
constexpr int kMaxMasked = 1 << 22;    // far more than any context holds; it bounds the growth of a text

// The "<...>" that `text` starts with, or nothing.
std::string_view tag_at(std::string_view text) {
  constexpr std::size_t kLongestTag = 64;
  const std::size_t end = text.substr(0, kLongestTag).find_first_of("<>", 1);
  return end != std::string_view::npos && text[0] == '<' && text[end] == '>' ? text.substr(0, end + 1) : "";
}

bool looks_like_tag(std::string_view token) {
  return (token.starts_with('<') && token.ends_with('>')) || (token.starts_with('[') && token.ends_with(']'));
}

}  // namespace

ControlTokens::ControlTokens(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                             const Syntax& syntax) {
  const std::string& source = chat_template.sources();
  for (std::size_t at = 0; (at = source.find('<', at)) != std::string::npos; ++at) {
    if (const std::string_view tag = tag_at(std::string_view(source).substr(at)); !tag.empty())
      in_data_.emplace(tag);
  }
  has_channels_ = syntax.is_harmony;
  const CallForm& calls = syntax.calls;
  const std::string marks = fmt::format(
      "{} {} {} {} {} {} <tool_call> </tool_call> <tool_response> </tool_response>", syntax.think_open,
      syntax.think_close, calls.open, calls.call_open, calls.call_close, calls.close);
  std::vector<bpe::AddedToken> controls;
  for (const std::string& token : tokenizer.added_tokens()) {
    const bool is_special = tokenizer.is_special(tokenizer.find(token).value_or(-1));
    if (!is_special && !(looks_like_tag(token) && source.find(token) != std::string::npos)) continue;
    controls.push_back({.spelling = token});
    in_data_.erase(token);
    if (marks.find(token) != std::string::npos) (is_special ? in_answers_ : in_prompts_).insert(token);
  }
  in_prompts_.insert(in_data_.begin(), in_data_.end());
  in_answers_.insert(in_prompts_.begin(), in_prompts_.end());
  finder_ = bpe::TokenFinder(std::move(controls));
}

ControlTokenMask::ControlTokenMask(const ControlTokens& controls, Json& messages, Json& variables,
                                   bool continues_final_message)
    : controls_(controls), is_used_(kStandIns) {
  find_used(messages);
  find_used(variables);
  for (Json& message : messages) {
    const Json role = message["role"];
    const bool is_continued = continues_final_message && &message == &messages.back();
    // If a message has its reasoning in a field of its own, a <think> in its content is ordinary text.
    const Json reasoning = message.value("reasoning_content", Json());
    const bool has_reasoning = reasoning.is_string() && reasoning != Json("");
    const bool is_data = message.erase(kHoldsData) > 0 || (has_reasoning && !is_continued);
    // The Harmony template refuses a finished assistant turn that contains its channel tags.
    const bool is_answer = role == "assistant" && (!controls.has_channels_ || is_continued);
    const bool is_prompt = role == "assistant" || role == "user" || role == "system" || role == "developer";
    Json content = std::move(message["content"]);
    mask(content, is_data || !is_prompt ? controls.in_data_
                  : is_answer           ? controls.in_answers_
                                        : controls.in_prompts_);
    mask(message, controls.in_data_);
    message["content"] = std::move(content);
  }
  mask(variables, controls.in_data_);
}

// A stand-in must not occur in the request, either as itself or as the escape that tojson may make of it.
void ControlTokenMask::find_used(const Json& value) {
  const auto find_in = [&](std::string_view text) {
    const auto use = [&](char32_t code) {
      if (code - kFirstStandIn < kStandIns) is_used_[code - kFirstStandIn] = true;
    };
    for (std::size_t at = 0; (at = text.find(kStandInLead, at)) != std::string_view::npos; ++at)
      use(bpe::character_at(text, at).code);
    for (std::size_t at = 0; (at = text.find("\\ua", at)) != std::string_view::npos; ++at)
      use(static_cast<char32_t>(std::strtol(std::string(text.substr(at + 2, 4)).c_str(), nullptr, 16)));
  };
  if (value.is_string()) find_in(value.get_ref<const std::string&>());
  for (auto item = value.begin(); value.is_structured() && item != value.end(); ++item) {
    if (value.is_object()) find_in(item.key());
    find_used(*item);
  }
}

const std::string& ControlTokenMask::stand_in_for(std::string_view character) {
  if (const auto known = stand_ins_.find(character); known != stand_ins_.end()) return known->second;
  const auto unused = std::find(is_used_.begin(), is_used_.end(), false);
  if (unused == is_used_.end())
    fail(
        "the conversation uses every Yi syllable, and one is needed to keep control tokens as text; leave "
        "one out");
  *unused = true;
  std::string& stand_in = stand_ins_[std::string(character)];
  append_utf8(stand_in, kFirstStandIn + (unused - is_used_.begin()));
  return stand_in;
}

void ControlTokenMask::mask(Json& value, const ControlTokens::Tags& kept) {
  if (value.is_string()) return mask(value.get_ref<std::string&>(), kept, false);
  if (value.is_array()) {
    for (Json& item : value) mask(item, kept);
  }
  if (!value.is_object()) return;
  Json::object_t masked;
  masked.reserve(value.size());
  for (auto& [key, item] : value.get_ref<Json::object_t&>()) {
    std::string own = key;
    mask(own, kept, true);
    mask(item, kept);
    masked.emplace_back(std::move(own), std::move(item));
  }
  value = std::move(masked);
}

// Any '<' may start a control token once the template has joined or cut texts, so each is masked unless it
// starts one of the `kept` tags. Keys need care too: some templates put a schema's keys between '<' and '>'.
void ControlTokenMask::mask(std::string& text, const ControlTokens::Tags& kept, bool is_key) {
  // Keys that are plain words stay unmasked, since templates look them up and sort them.
  const bool is_odd_key =
      is_key && !text.empty() &&
      (std::ispunct(static_cast<unsigned char>(text[0])) != 0 || text.find('>') != std::string::npos);
  const bool is_tag_name = is_odd_key && controls_.finder_.longest_prefix('<' + text + '>') != nullptr;
  std::string masked;
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    const bool may_start =
        rest[0] == '<' ? !kept.contains(tag_at(rest)) : controls_.finder_.longest_prefix(rest) != nullptr;
    if (!may_start && !(at == 0 && is_tag_name)) continue;
    if (++masked_ > kMaxMasked)
      throw PromptTooLong(fmt::format("the prompt is too long: it has over {} tags; shorten it", kMaxMasked));
    const std::string_view character = rest.substr(0, bpe::character_at(rest, 0).size);
    masked.append(text, done, at - done).append(stand_in_for(character));
    done = at + character.size();
  }
  if (done > 0) text = std::move(masked.append(text, done));
}

PromptText ControlTokenMask::restore(std::string rendered) const {
  if (stand_ins_.empty()) return {std::move(rendered)};
  struct Swap {
    std::string from;
    std::string to;
  };
  std::vector<Swap> swaps;
  const auto in_ascii = [](const std::string& text) {
    const std::string quoted = Json(text).dump(-1, ' ', true);
    return quoted.substr(1, quoted.size() - 2);
  };
  for (const auto& [character, stand_in] : stand_ins_)
    swaps.insert(swaps.end(), {{stand_in, character}, {in_ascii(stand_in), in_ascii(character)}});
  PromptText prompt;
  std::string& text = prompt.text;
  text.reserve(rendered.size());
  std::vector<bool> is_restored;  // for each byte of `text`: whether a restored character starts there
  for (std::string_view rest = rendered; !rest.empty();) {
    const std::size_t run = std::min(rest.find_first_of("\xEA\\", 1), rest.size());
    const auto swap =
        std::ranges::find_if(swaps, [&](const Swap& each) { return rest.starts_with(each.from); });
    is_restored.resize(text.size());
    is_restored.push_back(swap != swaps.end());
    text += swap != swaps.end() ? swap->to : rest.substr(0, run);
    rest.remove_prefix(swap != swaps.end() ? swap->from.size() : run);
  }
  is_restored.resize(text.size() + 1);
  for (std::size_t at = 0; at < text.size(); ++at) {
    if ((is_restored[at] || is_restored[at + 1]) &&
        controls_.finder_.longest_prefix(std::string_view(text).substr(at)) != nullptr)
      prompt.plain_offsets.push_back(at);
  }
  return prompt;
}

}  // namespace forerun
