#include "text/reply/call_finder.h"

#include <algorithm>
#include <array>
#include <utility>

namespace forerun {

void CallFinder::take(char byte, ReplyParts& parts) {
  // In forms without an opening tag, a call must be the whole answer, so none can follow text.
  const bool is_too_late = syntax_.call_open.empty() && !is_reasoning() && last_letter_ && !series_.is_open;
  if (rules_.tools.empty() || is_too_late) return write_text(std::exchange(held_, {}) + byte, parts);
  if (!is_in_call() && code_.take(byte) && series_.is_in_code) give_up(parts);
  dispatch(byte, parts);
}

void CallFinder::flush(Ending ending, ReplyParts& parts) {
  if (call_ && ending == Ending::kByModel && call_->complete(series_.is_tentative, call_parts(parts)))
    end_call(parts);
  if (is_in_call()) return call_->flush(parts);
  if (series_.is_tentative && ending == Ending::kByModel && series_.calls > 0 && !series_.lacks_end_tag &&
      !series_.is_quoted && !call_ && tag_.empty()) {
    for (const ReplyPart& part : series_.parts) add_part(parts, part.kind, part.text);
    whole_calls_ += series_.calls;
    held_.clear();
  }
  write_text(held_ + tag_, parts);
  held_ = tag_ = "";
}

void CallFinder::dispatch(char byte, ReplyParts& parts) {
  if (call_) return take_call(byte, parts);
  if (series_.is_open) return take_between_calls(byte, parts);
  take_text(byte, parts);
}

void CallFinder::take_text(char byte, ReplyParts& parts) {
  if (is_blank(byte)) return held_.push_back(byte);
  const bool starts_text = !last_letter_;
  const bool starts_line = starts_text || held_.ends_with('\n');
  const bool opens_list = byte == '[' && rules_.form == ToolForm::kGranite;
  const bool opens_fence = byte == '`' && starts_text && !is_reasoning() && !syntax_.call_open.empty();
  const bool is_indented = last_letter_ && is_among('\n', held_) && held_.ends_with("    ");
  const bool may_open = byte == '<' || opens_fence ||
                        (starts_line && (byte == '{' || opens_list || byte == syntax_.call_lead[0]));
  if (!may_open) return write_text(std::exchange(held_, {}) + byte, parts);
  const bool is_in_sentence =
      last_letter_ && !is_among('\n', held_) &&
      (held_.empty() ? is_among(*last_letter_, "\"'(") : !is_among(*last_letter_, ".!?"));
  const bool is_quoted = held_.empty() && recent_.ends_with('`') && is_among(recent_[0], kBeforeCodeSpan);
  series_ = {.is_open = true,
             .starts_text = starts_text,
             .starts_line = starts_line,
             .is_in_code = code_.is_open(),
             .is_tentative = is_reasoning() || code_.is_open() || is_in_sentence || is_indented || is_quoted,
             .is_quoted = is_quoted};
  take_between_calls(byte, parts);
}

void CallFinder::take_between_calls(char byte, ReplyParts& parts) {
  if (tag_.empty() && byte == '{') {
    const bool is_span = series_.has_fence && series_.calls == 0 && held_.find("```") == std::string::npos;
    series_.is_quoted = series_.is_quoted || is_span;
    series_.is_tentative = series_.is_tentative || is_span;
    if (!series_.has_open_tag && series_.calls == 0 && !syntax_.call_open.empty()) {
      series_.is_tentative = true;
      series_.lacks_end_tag =
          follows_colon_ || series_.is_in_code || (is_reasoning() && !series_.starts_text);
    }
    call_ = read_json_call(rules_, series_.has_open_tag);
    return take_call(byte, parts);
  }
  if (tag_.empty() && take_fence(byte)) return;
  if (tag_.empty() && (is_blank(byte) || is_among(byte, series_.calls > 0 ? "[],;}" : "[],;"))) {
    if (!held_.empty() || byte == '[') held_ += byte;
    return;
  }
  tag_ += byte;
  take_tag(parts);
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

void CallFinder::take_tag(ReplyParts& parts) {
  if (series_.has_fence && !series_.has_open_tag) return give_up(parts);  // tags in a fence are only quoted
  const ToolForm form = rules_.form;
  const bool has_begun = series_.has_open_tag || series_.calls > 0;
  const bool takes_other_mark = form == ToolForm::kGranite && (series_.starts_text || is_reasoning());
  const bool takes_bare_lead = form == ToolForm::kQwenXml || form == ToolForm::kGemma;
  const std::array<std::string_view, 4> tags{
      syntax_.call_open, has_begun || takes_other_mark ? kCallOpen : "",
      has_begun || takes_bare_lead ? syntax_.call_lead : "", has_begun ? syntax_.call_close : ""};
  if (std::ranges::none_of(tags, [&](std::string_view tag) { return tag.starts_with(tag_); }))
    return give_up(parts);
  if (std::ranges::count(tags, tag_) == 0) return;
  if (tag_ == syntax_.call_lead) {
    // Gemma's lead, "call:", also occurs in prose.
    if (!has_begun && (!series_.starts_line || form == ToolForm::kGemma)) series_.is_tentative = true;
    call_ = syntax_.read_call(rules_, series_.has_open_tag);
  } else if (tag_ == syntax_.call_close) {
    series_.lacks_end_tag = false;
    if (std::exchange(series_.has_fence, false)) code_ = {};
  } else {
    series_.has_open_tag = series_.follows_open_tag = true;
  }
  if (!held_.empty() || tag_ != syntax_.call_close) held_ += tag_;
  tag_.clear();
}

void CallFinder::take_call(char byte, ReplyParts& parts) {
  const CallReader::Status status = call_->take(byte, call_parts(parts));
  held_ += byte;
  // A call that is only mentioned may stay unfinished, and must not swallow the next one.
  const std::string_view mark = syntax_.call_open;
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
  std::string next;
  if (const std::size_t last = text.rfind('<');
      last != std::string::npos && last > text.find_first_not_of(kBlanks)) {
    const std::string_view tail = std::string_view(text).substr(last);
    if (syntax_.call_open.starts_with(tail) || syntax_.call_lead.starts_with(tail)) next = tail;
  }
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
