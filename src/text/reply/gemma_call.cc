#include <nlohmann/json.hpp>

#include "io/json_scanner.h"
#include "text/reply/syntax.h"

namespace forerun {
namespace {

// Rewrites name{key:<|"|>text<|"|>,more:[1,true]} as JSON. Keys are bare, and strings have no escapes.
class GemmaCall final : public CallReader {
 public:
  bool has_name() const override { return has_name_; }

  Verdict take(char byte, ReplyParts& parts) override {
    if (!has_name_) {
      if (is_blank(byte) || byte == '<' || (byte == '{' && word_.empty())) return Verdict::kNoCall;
      has_name_ = byte == '{';
      if (has_name_) add_part(parts, ReplyPart::Kind::kCall, std::exchange(word_, {}));
    }
    if (!has_name_) {
      word_ += byte;
    } else if (in_string_) {
      take_string(byte, parts);
    } else {
      take_structure(byte, parts);
    }
    return has_name_ && closers_.empty() ? Verdict::kEnded : Verdict::kGoesOn;
  }

  void flush(ReplyParts& parts) override {
    add_escaped(parts, in_string_ ? string_end_.flush(kGemmaQuote) : word_);
  }

 private:
  static void write(std::string_view text, ReplyParts& parts) {
    add_part(parts, ReplyPart::Kind::kArguments, text);
  }

  void take_string(char byte, ReplyParts& parts) {
    std::string passed;
    in_string_ = !string_end_.take(byte, kGemmaQuote, passed);
    add_escaped(parts, in_string_ ? passed : string_end_.flush(""));
    if (!in_string_) write("\"", parts);
  }

  void take_structure(char byte, ReplyParts& parts) {
    if (word_.empty() && is_blank(byte)) return;
    // Models also write JSON's strings.
    const bool is_quoted = (word_.empty() ? byte : word_[0]) == '"' && !json_string_.take(byte);
    if (word_.empty() && (byte == '{' || byte == '[')) {
      write({&byte, 1}, parts);
      closers_ += byte == '{' ? '}' : ']';
      is_key_ = byte == '{';
    } else if (!is_quoted && byte == closers_.back()) {
      close(parts);
    } else if (!is_quoted && (byte == ',' || (byte == ':' && is_key_))) {
      write_word(parts);
      write(byte == ',' ? ", " : ": ", parts);
      is_key_ = byte == ',' && closers_.back() == '}';
    } else {
      word_ += byte;
      in_string_ = word_ == kGemmaQuote;
      if (in_string_) {
        word_.clear();
        write("\"", parts);
      } else if (const std::string_view end = syntax_of(ToolForm::kGemma).call_close;
                 !is_quoted && word_.ends_with(end)) {
        word_.resize(word_.size() - end.size());
        while (!closers_.empty()) close(parts);
      }
    }
  }

  void close(ReplyParts& parts) {
    write_word(parts);
    write({&closers_.back(), 1}, parts);
    closers_.pop_back();
    is_key_ = false;
  }

  // The template shows null as None. What is no JSON value is a string.
  void write_word(ReplyParts& parts) {
    std::string word = std::exchange(word_, {});
    while (!word.empty() && is_blank(word.back())) word.pop_back();
    if (word.empty()) return;
    if (word == "None" && !is_key_) word = "null";
    const Json value = try_parse_json(word);
    write((is_key_ ? value.is_string() : !value.is_discarded()) ? word : dump_json(word), parts);
  }

  std::string word_;     // the name, a key or a value, until its end shows
  std::string closers_;  // of the open objects and lists
  MarkScanner string_end_;
  JsonScanner json_string_;
  bool has_name_ = false;
  bool is_key_ = false;
  bool in_string_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_gemma_call(const ReplyRules& /*rules*/) {
  return std::make_unique<GemmaCall>();
}

}  // namespace forerun
