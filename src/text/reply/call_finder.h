#pragma once

#include <memory>
#include <optional>
#include <string>

#include "text/reply/call_reader.h"
#include "text/reply/markdown_code.h"

namespace forerun {

// Separates tool calls from the content or reasoning around them, and drops the white space beside them. It
// serves every Syntax but Harmony, and also drops the mark that closes the content.
//
// Consecutive calls form a series. A series is *tentative* if the model may only be mentioning it: in
// reasoning, in Markdown code, in the middle of a sentence, and usually when the opening tag is missing. A
// tentative series is held back, and counts only if the model ends its answer with it.
class CallFinder {
 public:
  // `text_kind` is kContent or kReasoning. The rules must outlive the finder.
  CallFinder(const ReplyRules& rules, ReplyPart::Kind text_kind);

  void take(char byte, ReplyParts& parts);
  void flush(Ending ending, ReplyParts& parts);

  bool is_in_call() const { return call_ && call_->has_name() && !series_.is_tentative; }
  int whole_calls() const { return whole_calls_; }
  std::size_t held_bytes() const { return held_.size() + tag_.size(); }

 private:
  struct Series {
    bool is_open = false;
    bool starts_text = false;
    bool starts_line = false;
    bool is_in_code = false;
    bool is_tentative = false;
    bool has_open_tag = false;
    bool follows_open_tag = false;  // no call has come since the last opening tag
    bool takes_name = false;        // a word that comes now starts a call, if the form has no lead
    bool ends_content = false;      // it holds only the mark that closes the content
    bool is_quoted = false;         // it starts an inline code span, so it never counts
    bool has_fence = false;         // its JSON is in a code fence
    bool lacks_end_tag = false;     // bare JSON after a colon, in code or in reasoning: needs an end tag
    int calls = 0;
    ReplyParts parts;  // held back while the series is tentative
  };

  enum class Role { kOpener, kOtherOpener, kLead, kCloser, kContentClose };  // the last two close

  // The marks that match the start of a text.
  struct Found {
    std::size_t size = 0;  // of the longest whole mark, or 0
    Role role = Role::kOpener;
    bool may_grow = false;   // more text may complete a longer one
    bool may_close = false;  // and that one may be a closer

    bool is_none() const { return size == 0 && !may_grow; }
  };

  bool allows(Role role, const Series& series) const;
  Found find_mark(std::string_view text, const Series& series) const;
  bool may_start_unmarked(char byte, const Series& series) const;
  void dispatch(char byte, ReplyParts& parts);
  void take_text(char byte, ReplyParts& parts);
  void take_between_calls(char byte, ReplyParts& parts);
  void take_unmarked(char byte, ReplyParts& parts);
  bool take_fence(char byte);
  void take_tag(ReplyParts& parts);
  void take_last_tag(Ending ending);
  void take_mark(Found found);
  void begin_named_call();
  void take_call(char byte, ReplyParts& parts);
  void end_call(ReplyParts& parts);
  void give_up(ReplyParts& parts);
  void write_text(std::string_view text, ReplyParts& parts);

  bool is_reasoning() const { return text_kind_ == ReplyPart::Kind::kReasoning; }
  ReplyParts& call_parts(ReplyParts& parts) { return series_.is_tentative ? series_.parts : parts; }

  const ReplyRules& rules_;
  const CallForm& form_;
  std::vector<std::pair<std::string_view, Role>> marks_;
  bool is_whole_answer_;  // the form has no mark that could announce a call after text
  ReplyPart::Kind text_kind_;
  MarkdownCode code_;
  std::optional<char> last_letter_;  // the last non-blank byte of the text written so far
  bool follows_colon_ = false;       // the text ends with a colon, ignoring blanks and Markdown emphasis
  bool has_call_since_text_ = false;
  std::string recent_ = " ";  // the last two bytes of the text
  std::string held_;          // blanks, or an open series' raw text, which is written out if it is no call
  std::string tag_;           // the bytes after held_ that may become a tag
  Series series_;
  std::unique_ptr<CallReader> call_;
  int whole_calls_ = 0;
};

}  // namespace forerun
