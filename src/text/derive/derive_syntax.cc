#include "text/derive/derive_syntax.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "text/derive/call_marks.h"
#include "text/derive/lexemes.h"
#include "text/derive/probes.h"
#include "text/reply/mark.h"
#include "text/reply/parser.h"

namespace forerun {
namespace {

using probe::Rendering;

constexpr const char* kCallsNote =
    "the chat template writes tool calls in a form that cannot be read back, so some calls may be returned "
    "as content; tool_choice `required` avoids that";
constexpr const char* kReasoningNote =
    "the chat template writes reasoning in a form that cannot be read back, so it may be returned as content";

std::string_view before(std::string_view text, std::string_view part) {
  return text.substr(0, text.find(part));
}

std::string_view after(std::string_view text, std::string_view part) {
  return text.substr(std::min(before(text, part).size() + part.size(), text.size()));
}

bool is_empty(std::string_view text) { return trimmed(text).empty(); }

// The text up to its first tag that a blank or the end follows, or all of it.
std::string_view first_mark(std::string_view text) {
  for (const std::string_view lexeme : lexemes_of(text)) {
    const std::size_t end = end_in(text, lexeme);
    if (is_tag(lexeme) && (end == text.size() || is_blank(text[end]))) return trimmed(text.substr(0, end));
  }
  return trimmed(text);
}

std::string_view through_first_tag(std::string_view text) {
  const std::vector<std::string_view> lexemes = lexemes_of(text);
  const auto tag = std::ranges::find_if(lexemes, is_tag);
  return trimmed(tag == lexemes.end() ? text : text.substr(0, end_in(text, *tag)));
}

// What the parser makes of a reply.
struct ReadBack {
  std::string reasoning;
  std::string content;
  std::vector<std::pair<std::string, Json>> calls;

  bool operator==(const ReadBack&) const = default;
};

// What the parser should make of a probe turn with simple arguments.
ReadBack expected_of(const probe::Turn& turn) {
  ReadBack expected{std::string(turn.thinks ? probe::kThought : ""),
                    std::string(turn.answers ? probe::kAnswer : "")};
  for (int i = 0; i < turn.calls; ++i)
    expected.calls.emplace_back(probe::kNames[i], probe::simple_arguments());
  return expected;
}

ReadBack read_back(const Syntax& syntax, std::string_view reply, Thinking thinking = Thinking::kNever) {
  const ReplyRules rules{thinking, std::make_shared<const Syntax>(syntax), read_tools(probe::tools(true))};
  const std::unique_ptr<ReplyParser> parser = parse_reply(rules);
  ReplyParts parts;
  parser->push(reply, parts);
  parser->flush(Ending::kByModel, parts);
  ReadBack read;
  for (const auto& [kind, text] : parts) {
    if (kind == ReplyPart::Kind::kReasoning) read.reasoning += trimmed(text);
    if (kind == ReplyPart::Kind::kContent) read.content += trimmed(text);
    if (kind == ReplyPart::Kind::kCall) read.calls.emplace_back(text, Json());
    if (kind == ReplyPart::Kind::kArguments) read.calls.back().second = try_parse_json(text);
  }
  return read;
}

class SyntaxProber {
 public:
  SyntaxProber(const ChatTemplate& chat_template, const std::vector<std::string>& end_tokens)
      : template_(chat_template),
        syntax_(*syntax_of(form_mentioned_in(chat_template.sources()))),
        end_tokens_(end_tokens) {}

  Syntax derive() {
    end_tokens_.insert(end_tokens_.end(), syntax_.ends.begin(), syntax_.ends.end());
    render_calls();
    answer_ = probe::render(template_, {.answers = true});
    find_turn_end();
    if (!syntax_.is_harmony) {
      find_think_marks();
      find_content_marks();
      if (calls_) find_call_form(*calls_);
      // A template that reads the field may write calls in a way that no probe shows.
      syntax_.writes_calls = calls_ || template_.mentions(".tool_calls") ||
                             template_.mentions("'tool_calls'") || template_.mentions("\"tool_calls\"");
    }
    check_calls();
    check_reasoning();
    return syntax_;
  }

 private:
  // Renders as many calls as the template takes, with the ids that it needs.
  void render_calls() {
    for (const IdForm ids : {IdForm::kNineCharacters, IdForm::kNamed}) {
      for (const int count : {2, 1}) {
        calls_turn_ = {.calls = count, .ids = ids};
        calls_ = probe::render(template_, calls_turn_);
        if (!calls_) continue;
        if (!probe::render(template_, {.calls = count, .ids = IdForm::kAny})) syntax_.id_form = ids;
        leave_out_empty_content();
        return;
      }
    }
  }

  // Some templates put the marks of content around an empty string, and others print a null as None.
  void leave_out_empty_content() {
    probe::Turn turn = calls_turn_;
    turn.has_null_content = true;
    std::optional<Rendering> bare = probe::render(template_, turn);
    if (!bare || !calls_ || bare->reply().size() >= calls_->reply().size()) return;
    calls_turn_ = turn;
    calls_ = std::move(bare);
  }

  std::string_view before_end_token(std::string_view text) const {
    for (const std::string& token : end_tokens_) text = before(text, token);
    return text;
  }

  // Finds the text that the template puts after every turn. It starts at the EOS token. If the template
  // writes none, it is the text that an answer and calls both end with.
  void find_turn_end() {
    if (!answer_) return;
    std::string_view tail = after(answer_->turn, probe::kAnswer);
    turn_end_ = tail.substr(before_end_token(tail).size());
    if (!turn_end_.empty()) return;
    std::string_view other = calls_ ? calls_->reply() : tail;
    turn_end_ = take_common_end(tail, other);
  }

  // `reply` without the end of the turn, which is looked for after the probe text `last`.
  std::string_view written(std::string_view reply, std::string_view last) const {
    const std::size_t kept = std::min(reply.rfind(last), reply.size());
    const std::string_view tail = reply.substr(kept);
    const std::string_view cut = before_end_token(tail);
    return reply.substr(0, kept + (cut.size() < tail.size() ? cut : without_end(tail, turn_end_)).size());
  }

  // For a template that does not write reasoning, but mentions its closing tag, as in
  // content.split('</think>').
  void find_mentioned_think_marks() {
    syntax_.may_think = template_.mentions(syntax_.think_open) || template_.mentions(syntax_.think_close);
    if (syntax_.may_think) return;
    for (const std::string_view lexeme : lexemes_of(template_.sources())) {
      const std::string word = in_lower_case(std::string(lexeme));
      const bool names_thought =
          word.find("think") != std::string::npos || word.find("thought") != std::string::npos;
      if (!is_tag(lexeme) || lexeme[1] != '/' || !names_thought) continue;
      syntax_.think_close = lexeme;
      syntax_.think_open = std::string(lexeme).erase(1, 1);
      syntax_.may_think = true;
      return;
    }
  }

  // The closing mark is what follows the thought both before an answer and before calls.
  void find_think_marks() {
    thought_ = probe::render(template_, {.thinks = true, .answers = true});
    probe::Turn turn = calls_turn_;
    turn.thinks = true;
    const std::optional<Rendering> acting = calls_ ? probe::render(template_, turn) : std::nullopt;
    const std::optional<Rendering>& any = thought_ ? thought_ : acting;
    if (!any) return find_mentioned_think_marks();

    std::string_view next =
        before(before(after(any->turn, probe::kThought), probe::kAnswer), probe::kNames[0]);
    std::string_view other = acting ? after(acting->turn, probe::kThought) : "";
    std::string_view close =
        thought_ && acting ? first_mark(take_common_start(next, other)) : through_first_tag(next);
    // Marks such as <|open|>think<|sep|> and <|close|>think<|sep|> end alike.
    const std::vector<std::string_view> lead = lexemes_of(before(any->turn, probe::kThought));
    if (const std::size_t same = lead.empty() ? 0 : close.find(lead.back());
        same > 0 && same != std::string_view::npos)
      close = close.substr(0, same + lead.back().size());
    const std::string_view open = think_open_of(*any, close);
    if (open.empty() || close.empty()) {
      syntax_.reasoning_note = kReasoningNote;
      return find_mentioned_think_marks();
    }
    syntax_.may_think = true;
    syntax_.think_open = open;
    syntax_.think_close = close;
    syntax_.prompts_end_with_think_close = trimmed(any->prompt).ends_with(close) &&
                                           trimmed(any->reply()).starts_with(open) &&
                                           any->turn.starts_with(any->prompt);
  }

  // The opening mark is what the model writes before its thought, or else what the prompt ends with.
  static std::string_view think_open_of(const Rendering& rendering, std::string_view close) {
    const std::string_view own = trimmed(before(rendering.reply(), probe::kThought));
    if (!own.empty()) return own;
    std::string_view prompt = without_end(rendering.prompt, close);
    std::string_view turn = rendering.turn;
    const std::string_view common = take_common_start(prompt, turn);
    if (!is_empty(prompt)) return trimmed(prompt);
    // It starts at the last tag that the closing mark does not end with too.
    const std::vector<std::string_view> lexemes = lexemes_of(common);
    for (auto lexeme = lexemes.rbegin(); lexeme != lexemes.rend(); ++lexeme) {
      const std::string_view mark = common.substr(start_in(common, *lexeme));
      if (is_tag(*lexeme) && !close.ends_with(mark)) return mark;
    }
    return lexemes.empty() ? "" : lexemes.back();
  }

  // A reply without its thought, which may be empty or lack its opening mark.
  std::string_view after_thought(const Rendering& rendering) const {
    const std::string_view reply = rendering.reply();
    if (!syntax_.may_think) return reply;
    const std::string_view start = before(before(reply, probe::kAnswer), probe::kNames[0]);
    if (start.find(syntax_.think_close) != std::string_view::npos) return after(reply, syntax_.think_close);
    // If the prompt has begun the closing mark, the reply starts with the rest of it.
    const std::string_view header = before(before(rendering.turn, probe::kAnswer), probe::kNames[0]);
    const std::string_view rest = after(rendering.turn, syntax_.think_close);
    return header.find(syntax_.think_close) != std::string_view::npos && rest.size() < reply.size() ? rest
                                                                                                    : reply;
  }

  void find_content_marks() {
    if (!answer_) return;
    std::string_view open = trimmed(before(after_thought(*answer_), probe::kAnswer));
    if (open.empty() && thought_) open = trimmed(before(after_thought(*thought_), probe::kAnswer));
    // A model that skips its thought may start with the closing mark alone.
    if (open.empty() && thinking_after(answer_->prompt, "", syntax_) == Thinking::kMayOpen &&
        trimmed(answer_->reply()).starts_with(syntax_.think_close))
      open = syntax_.think_close;
    // A mark that is a word must not match the start of a longer one.
    syntax_.content_open = std::string(open) + (!open.empty() && is_word_byte(open.back()) ? " " : "");
    const std::string_view close = trimmed(after(written(answer_->reply(), probe::kAnswer), probe::kAnswer));
    if (is_tag(close)) syntax_.content_close = close;
  }

  std::string_view calls_text(const Rendering& rendering, std::string_view last) const {
    return written(without_start(after_thought(rendering), syntax_.content_open), last);
  }

  void find_call_form(const Rendering& calls) {
    const std::string_view whole = calls_text(calls, probe::kNumber);
    // A template may write no end token after calls. They then run into the text that follows the last turn.
    const std::string_view postamble =
        before_end_token(turn_end_.substr(through_first_tag(turn_end_).size()));
    const std::string_view text = without_end(whole, postamble);
    Syntax derived = syntax_;
    if (const std::optional<CallForm> form = derive_call_form(text)) {
      derived.calls = *form;
      if (trimmed(form->open) == syntax_.calls.open) derived.calls.other_open = syntax_.calls.other_open;
      if (text.size() < whole.size()) derived.calls.postamble = postamble;
      derived.calls_note.clear();
      take_end_of_calls(derived);
      if (derived.calls.postamble.empty()) derived.calls.postamble = turn_end_tag();
    }
    if (read_back(derived, whole) == expected_of(calls_turn_)) syntax_ = std::move(derived);
  }

  // The tag that ends a turn, if it is no EOS token and so reaches the parser.
  std::string_view turn_end_tag() const {
    const std::vector<std::string_view> lexemes = lexemes_of(before_end_token(turn_end_));
    return !lexemes.empty() && is_tag(lexemes[0]) ? lexemes[0] : "";
  }

  // Calls may have an end token of their own, such as <|calls|>. It shows as a lone closing tag of a series
  // that has no opening mark, in a turn that lacks the usual end.
  void take_end_of_calls(Syntax& syntax) const {
    const std::string_view close = trimmed(syntax.calls.close);
    const bool has_usual_end = calls_ && without_end(calls_->turn, turn_end_).size() < calls_->turn.size();
    if (is_empty(turn_end_) || has_usual_end || !is_empty(syntax.calls.open) ||
        lexemes_of(close).size() != 1 || !is_tag(close))
      return;
    syntax.ends.emplace_back(close);
    syntax.calls.postamble = std::exchange(syntax.calls.close, {});
  }

  // Whether the parser reads the template's whole text for `turn` back, or the template does not write such a
  // turn.
  bool reads_back(const probe::Turn& turn) const {
    const std::optional<Rendering> rendering = probe::render(template_, turn);
    if (!rendering) return true;
    const std::string_view reply =
        written(rendering->reply(), turn.answers ? probe::kAnswer : probe::kNumber);
    // A past turn may show a thought that its prompt does not open, or lack one that its prompt does.
    const bool is_open = turn.thinks ? is_empty(before(reply, probe::kThought))
                                     : thinking_after(rendering->prompt, "", syntax_) == Thinking::kIsOpen &&
                                           reply.find(syntax_.think_close) != std::string_view::npos;
    const Thinking thinking = !syntax_.may_think ? Thinking::kNever
                              : is_open          ? Thinking::kIsOpen
                                                 : Thinking::kMayOpen;
    return read_back(syntax_, reply, thinking) == expected_of(turn);
  }

  void check_calls() {
    if (!calls_ || !syntax_.calls_note.empty()) return;
    const probe::Turn one_call{.calls = 1, .ids = calls_turn_.ids};
    if (!reads_back(calls_turn_) || !reads_back(one_call)) {
      syntax_.calls_note = kCallsNote;
    } else if (!syntax_.is_harmony) {  // Harmony's arguments are plain JSON
      check_hard_arguments();
    }
  }

  void check_hard_arguments() {
    probe::Turn turn = calls_turn_;
    turn.has_hard_arguments = true;
    const std::optional<Rendering> hard = probe::render(template_, turn);
    if (!hard) return;
    const ReadBack read = read_back(syntax_, calls_text(*hard, probe::kLastHardKey));
    const Json got = read.calls.empty() ? Json() : read.calls[0].second;
    const Json expected = probe::hard_arguments();
    std::vector<std::string_view> types;
    for (const auto& [key, value] : expected.items()) {
      if (!got.is_object() || got.value(key, Json()) != value) types.emplace_back(value.type_name());
    }
    if (types.empty()) return;
    syntax_.calls_note = fmt::format(
        "the chat template spells some arguments of tool calls in a way of its own, so a value of type {} "
        "may come back wrong; a strict tool avoids that",
        fmt::join(types, " or "));
  }

  void check_reasoning() {
    probe::Turn acting = calls_turn_;
    acting.thinks = true;
    const bool has_known_calls = calls_ && reads_back(calls_turn_);
    if (!reads_back({.thinks = true, .answers = true}) || (has_known_calls && !reads_back(acting)))
      syntax_.reasoning_note = kReasoningNote;
  }

  const ChatTemplate& template_;
  Syntax syntax_;
  std::vector<std::string> end_tokens_;
  probe::Turn calls_turn_;
  std::optional<Rendering> calls_;
  std::optional<Rendering> answer_;
  std::optional<Rendering> thought_;  // with an answer
  std::string_view turn_end_;         // in answer_
};

}  // namespace

std::shared_ptr<const Syntax> derive_syntax(const ChatTemplate& chat_template,
                                            const std::vector<std::string>& end_tokens) {
  return std::make_shared<const Syntax>(SyntaxProber(chat_template, end_tokens).derive());
}

}  // namespace forerun
