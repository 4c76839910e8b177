#include "text/reply/call_finder.h"

#include <algorithm>
#include <utility>

#include "text/reply/mark.h"

namespace forerun {

CallFinder::CallFinder(const ReplyRules& rules, ReplyPart::Kind text_kind)
    : rules_(rules),
      form_(rules.syntax->calls),
      is_whole_answer_(form_.starts_bare() && form_.openers().empty()),
      text_kind_(text_kind) {
  if (!is_reasoning() && !rules.syntax->content_close.empty())
    marks_.emplace_back(rules.syntax->content_close, Role::kContentClose);
  if (rules.tools.empty()) return;
  for (const std::string_view mark : form_.openers()) marks_.emplace_back(mark, Role::kOpener);
  for (const std::string_view mark : form_.closers()) marks_.emplace_back(mark, Role::kCloser);
  marks_.emplace_back(form_.other_open, Role::kOtherOpener);
  marks_.emplace_back(trimmed(form_.named_form().lead), Role::kLead);
}

void CallFinder::take(char byte, ReplyParts& parts) {
  if (marks_.empty()) return write_text({&byte, 1}, parts);
  if (!is_in_call() && code_.take(byte) && series_.is_in_code) give_up(parts);
  dispatch(byte, parts);
}

void CallFinder::flush(Ending ending, ReplyParts& parts) {
  if (call_ && ending == Ending::kByModel && call_->complete(series_.is_tentative, call_parts(parts)))
    end_call(parts);
  if (is_in_call()) return call_->flush(parts);
  if (!call_ && !tag_.empty()) take_last_tag(ending);
  if (series_.ends_content && !call_ && tag_.empty()) held_.clear();
  if (series_.is_tentative && ending == Ending::kByModel && series_.calls > 0 && !series_.lacks_end_tag &&
      !series_.is_quoted && !call_ && tag_.empty()) {
    for (const ReplyPart& part : series_.parts) add_part(parts, part.kind, part.text);
    whole_calls_ += series_.calls;
    held_.clear();
  }
  write_text(held_ + tag_, parts);
  held_ = tag_ = "";
}

bool CallFinder::allows(Role role, const Series& series) const {
  const bool has_begun = series.has_open_tag || series.calls > 0;
  if (role == Role::kOtherOpener) return has_begun || series.starts_text || is_reasoning();
  // A lead that is no tag, such as Gemma's "call:", must start a line to be noticed without an opening tag.
  if (role == Role::kLead)
    return has_begun || form_.lead.starts_with('<') || (!form_.is_json() && series.starts_line);
  return role != Role::kCloser || has_begun;
}

CallFinder::Found CallFinder::find_mark(std::string_view text, const Series& series) const {
  Found found;
  for (const auto& [mark, role] : marks_) {
    const MarkMatch match = allows(role, series) ? match_mark(mark, text) : MarkMatch{};
    found.may_grow = found.may_grow || match.is_partial();
    found.may_close = found.may_close || (match.is_partial() && role >= Role::kCloser);
    if (!match.is_whole() || match.size <= found.size) continue;
    found.size = match.size;
    found.role = role;
  }
  return found;
}

void CallFinder::dispatch(char byte, ReplyParts& parts) {
  if (call_) return take_call(byte, parts);
  if (series_.is_open) return take_between_calls(byte, parts);
  take_text(byte, parts);
}

// Whether a call, or a list or a code fence of calls, may start at `byte` without an opening mark.
bool CallFinder::may_start_unmarked(char byte, const Series& series) const {
  if (rules_.tools.empty() || !series.starts_line) return false;
  const bool is_first = series.starts_text || is_reasoning();
  if (byte == '{' || (byte == '[' && form_.is_list)) return is_first || !is_whole_answer_;
  if (byte == '`') return series.starts_text && !is_reasoning() && !is_whole_answer_;
  return is_word_byte(byte) && is_first && form_.starts_bare() && !form_.is_json() && !form_.is_list;
}

void CallFinder::take_text(char byte, ReplyParts& parts) {
  if (is_blank(byte)) return held_.push_back(byte);
  const bool starts_text = !last_letter_;
  const bool starts_line = starts_text || held_.ends_with('\n');
  const bool is_indented = last_letter_ && is_among('\n', held_) && held_.ends_with("    ");
  const Series place{.starts_text = starts_text, .starts_line = starts_line};
  const bool is_unmarked = may_start_unmarked(byte, place);
  if (!is_unmarked && find_mark({&byte, 1}, place).is_none())
    return write_text(std::exchange(held_, {}) + byte, parts);
  const bool is_in_sentence =
      last_letter_ && !is_among('\n', held_) &&
      (held_.empty() ? is_among(*last_letter_, "\"'(") : !is_among(*last_letter_, ".!?"));
  const bool is_quoted = held_.empty() && recent_.ends_with('`') && is_among(recent_[0], kBeforeCodeSpan);
  series_ = {.is_open = true,
             .starts_text = starts_text,
             .starts_line = starts_line,
             .is_in_code = code_.is_open(),
             .is_tentative = is_reasoning() || code_.is_open() || is_in_sentence || is_indented || is_quoted,
             .takes_name = is_unmarked && is_word_byte(byte),
             .is_quoted = is_quoted};
  take_between_calls(byte, parts);
}

void CallFinder::take_between_calls(char byte, ReplyParts& parts) {
  if (!tag_.empty() || !find_mark({&byte, 1}, series_).is_none()) {
    tag_ += byte;
    return take_tag(parts);
  }
  take_unmarked(byte, parts);
}

// Takes a byte between calls that is not part of a mark.
void CallFinder::take_unmarked(char byte, ReplyParts& parts) {
  if (is_word_byte(byte) && series_.takes_name && form_.named_form().lead.empty()) {
    series_.is_tentative = series_.is_tentative || !(series_.has_open_tag || form_.starts_bare());
    begin_named_call();
    return take_call(byte, parts);
  }
  if (byte == '{' && !rules_.tools.empty()) {
    const bool is_span = series_.has_fence && series_.calls == 0 && held_.find("```") == std::string::npos;
    series_.is_quoted = series_.is_quoted || is_span;
    series_.is_tentative = series_.is_tentative || is_span;
    if (!series_.has_open_tag && series_.calls == 0 && !(form_.is_json() && form_.starts_bare())) {
      series_.is_tentative = true;
      series_.lacks_end_tag =
          follows_colon_ || series_.is_in_code || (is_reasoning() && !series_.starts_text);
    }
    series_.ends_content = false;
    call_ = read_json_call(rules_, series_.has_open_tag);
    return take_call(byte, parts);
  }
  if (!series_.ends_content && take_fence(byte)) return;
  if (is_blank(byte) || (!series_.ends_content && is_among(byte, series_.calls > 0 ? "[],;}" : "[],;"))) {
    if (form_.is_list && is_among(byte, "[]")) series_.takes_name = byte == '[';
    if (!held_.empty() || byte == '[') held_ += byte;
    return;
  }
  tag_ += byte;
  give_up(parts);
}

// Consumes a code fence and its "json" label. Models may fence a whole answer, or the JSON in a call's tags.
bool CallFinder::take_fence(char byte) {
  const bool may_open = series_.follows_open_tag || (series_.calls == 0 && series_.starts_text);
  const bool is_label =
      series_.has_fence && is_among(byte, "json") && !held_.empty() && is_among(held_.back(), "`jso");
  if (!is_label && (byte != '`' || !(may_open || series_.has_fence))) return false;
  series_.has_fence = true;
  if (series_.calls == 0 || !held_.empty()) held_ += byte;
  return true;
}

// Waits for the longest mark that tag_ starts with.
void CallFinder::take_tag(ReplyParts& parts) {
  if (series_.has_fence && !series_.has_open_tag) return give_up(parts);  // tags in a fence are only quoted
  const Found found = find_mark(tag_, series_);
  if (found.may_grow) return;
  const std::string rest = tag_.substr(std::max<std::size_t>(found.size, 1));
  if (found.size > 0) {
    take_mark(found);
  } else {
    take_unmarked(std::exchange(tag_, {})[0], parts);
  }
  for (const char byte : rest) dispatch(byte, parts);
}

// The answer has ended inside tag_. A closing mark of several tags may be incomplete, because its last tag is
// the EOS token.
void CallFinder::take_last_tag(Ending ending) {
  const Found found = find_mark(tag_, series_);
  if (found.size == trimmed(tag_).size() && found.role >= Role::kCloser) return take_mark(found);
  if (ending != Ending::kByModel || !found.may_close || !is_among(trimmed(tag_).back(), ">]}`")) return;
  take_mark({tag_.size(), series_.calls > 0 ? Role::kCloser : Role::kContentClose});
}

void CallFinder::take_mark(Found found) {
  const bool closes = found.role >= Role::kCloser;
  if (!held_.empty() || !closes || series_.calls == 0) held_ += tag_.substr(0, found.size);
  tag_.clear();
  series_.ends_content = found.role == Role::kContentClose && series_.calls == 0 && !series_.has_open_tag;
  series_.takes_name = !closes;
  if (closes) {
    series_.lacks_end_tag = false;
    if (std::exchange(series_.has_fence, false) || (series_.calls > 0 && !series_.is_tentative)) code_ = {};
    return;
  }
  const bool has_begun = series_.has_open_tag || series_.calls > 0;
  if (found.role != Role::kLead || form_.lead_opens()) series_.has_open_tag = series_.follows_open_tag = true;
  if (found.role != Role::kLead) return;
  // A lead that is no tag also occurs in prose.
  const bool is_sure = form_.lead_opens() || (series_.starts_line && form_.lead.starts_with('<'));
  series_.is_tentative = series_.is_tentative || !(has_begun || is_sure);
  begin_named_call();
}

void CallFinder::begin_named_call() {
  const bool is_tagged = form_.named_form().style.kind == ArgumentStyle::Kind::kTags;
  call_ = (is_tagged ? read_tagged_call : read_bracket_call)(rules_, series_.has_open_tag);
}

void CallFinder::take_call(char byte, ReplyParts& parts) {
  const CallReader::Status status = call_->take(byte, call_parts(parts));
  held_ += byte;
  // A call that is only mentioned may stay unfinished, and must not swallow the next one.
  const std::string_view mark = trimmed(trimmed(form_.open).empty() ? form_.call_open : form_.open);
  const bool is_abandoned =
      !is_in_call() && !mark.empty() && held_.size() > mark.size() && held_.ends_with(mark) &&
      (status == CallReader::Status::kEnded || held_[held_.size() - mark.size() - 1] == '\n');
  if (status == CallReader::Status::kNoCall || is_abandoned) return give_up(parts);
  if (status == CallReader::Status::kEnded) return end_call(parts);
  if (is_in_call()) held_.clear();
}

void CallFinder::end_call(ReplyParts& parts) {
  const std::string unread(call_->unread());
  call_.reset();
  ++series_.calls;
  series_.follows_open_tag = false;
  series_.takes_name = trimmed(form_.call_open).empty();
  if (series_.is_tentative) {
    held_.resize(held_.size() - unread.size());
  } else {
    ++whole_calls_;
    has_call_since_text_ = true;
    held_.clear();
    code_ = {};
  }
  for (const char byte : unread) dispatch(byte, parts);
}

// The series is not a call after all: writes the held bytes as text, and rescans a partial tag at their end.
void CallFinder::give_up(ReplyParts& parts) {
  std::string text = std::exchange(held_, {}) + std::exchange(tag_, {});
  // Marks are short, so only the end of a long text is searched.
  constexpr std::size_t kLongestOpener = 128;
  std::size_t start = std::max(std::min(text.find_first_not_of(kBlanks), text.size() - 1) + 1,
                               text.size() - std::min(text.size(), kLongestOpener));
  for (; start < text.size(); ++start) {
    const Found found = find_mark(std::string_view(text).substr(start), {});
    if (found.may_grow || found.size == text.size() - start) break;
  }
  const std::string next = text.substr(start);
  text.resize(text.size() - next.size());
  held_ = split_off_blanks(text);
  write_text(text, parts);
  series_ = {};
  call_.reset();
  for (const char byte : next) dispatch(byte, parts);
}

void CallFinder::write_text(std::string_view text, ReplyParts& parts) {
  if (text.empty()) return;
  // Clients concatenate the text on both sides of a call, so separate the two with a newline.
  if (std::exchange(has_call_since_text_, false) && last_letter_ && !is_blank(text[0]))
    add_part(parts, text_kind_, "\n");
  if (const std::size_t last = text.find_last_not_of("*_ \n\r\t"); last != std::string_view::npos)
    follows_colon_ = text[last] == ':';
  if (!is_blank(text.back())) last_letter_ = text.back();
  recent_.append(text.substr(text.size() - std::min<std::size_t>(text.size(), 2)));
  recent_.erase(0, recent_.size() - std::min<std::size_t>(recent_.size(), 2));
  add_part(parts, text_kind_, text);
}

}  // namespace forerun
