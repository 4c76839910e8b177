#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "io/blanks.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace forerun::jinja {
namespace {

using Type = Lexeme::Type;
constexpr size_t kNowhere = std::string_view::npos;

bool is_decimal(char c) { return c >= '0' && c <= '9'; }
bool is_word(char c) {
  return is_decimal(c) || c == '_' || (c & 0x80) || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

// Every line ending becomes \n, inside string literals too, and one at the very end is dropped.
std::string normalize_lines(std::string_view source) {
  std::string out;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") out += source[i] == '\r' ? '\n' : source[i];
  }
  if (out.ends_with('\n')) out.pop_back();
  return out;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != kNowhere && !is_among(peek(tag + 1), "{%#")) tag = rest_.find('{', tag + 1);
      if (tag == kNowhere) {
        emit(Type::kText, take(rest_.size()));
        break;
      }
      const char opener = peek(tag + 1);
      const bool is_raw = names_tag(tag, "raw");
      text_and_opener(tag);
      if (is_raw) {
        raw();
      } else if (opener == '#') {
        comment();
      } else {
        code(opener);
      }
    }
    emit(Type::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  void emit(Type type, std::string_view text) { lexemes_.push_back({type, std::string(text), line_}); }
  void skip_space() { take(rest_.size() - strip(rest_, Side::kLeft).size()); }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += std::count(taken.begin(), taken.end(), '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool accept(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }

  // Whether the tag at `at` holds only `name`.
  bool names_tag(size_t at, std::string_view name) const {
    if (peek(at + 1) != '%') return false;
    const bool has_sign = is_among(peek(at + 2), "-+");
    std::string_view inner = strip(rest_.substr(at + 2 + has_sign), Side::kLeft);
    if (!inner.starts_with(name)) return false;
    inner = strip(inner.substr(name.size()), Side::kLeft);
    return inner.starts_with("%}") || inner.starts_with("-%}") || inner.starts_with("+%}");
  }

  // Emits the text before the tag at `tag`, trimmed as the tag asks, and consumes the opening delimiter.
  void text_and_opener(size_t tag) {
    const bool starts_line =
        rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    std::string_view text = take(tag);
    const bool is_output = take(2) == "{{";
    if (accept("-")) {
      text = strip(text, Side::kRight);
    } else if (!accept("+") && !is_output) {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && strip(text.substr(last_line), Side::kLeft).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) emit(Type::kText, text);
  }

  bool accept_closer(const std::string& closer) {
    if (accept("-" + closer)) {
      skip_space();
      return true;
    }
    if (closer == "}}") return accept(closer);
    return accept("+" + closer) || accept(closer + "\n") || accept(closer);
  }

  void comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail_at(line_, "the comment is never closed");
    take(end - (end > 0 && is_among(peek(end - 1), "-+")));
    accept_closer("#}");
  }

  void raw() {
    if (take(rest_.find("%}") + 2).ends_with("-%}")) skip_space();
    size_t tag = rest_.find("{%");
    while (tag != kNowhere && !names_tag(tag, "endraw")) tag = rest_.find("{%", tag + 1);
    if (tag == kNowhere) fail_at(line_, "'raw' has no 'endraw'");
    text_and_opener(tag);
    while (!accept_closer("%}")) take(1);
  }

  void code(char opener) {
    const int first_line = line_;
    const std::string closer = opener == '{' ? "}}" : "%}";
    emit(Type::kSymbol, std::string{'{', opener});
    // Inside a dict, }} closes no tag.
    for (int braces = 0; skip_space(), braces > 0 || !accept_closer(closer);) {
      if (rest_.empty()) fail_at(first_line, "the tag is never closed");
      braces += (peek() == '{') - (peek() == '}');
      if (peek() == '"' || peek() == '\'') {
        string();
      } else if (is_decimal(peek())) {
        number();
      } else if (is_word(peek())) {
        emit(Type::kName, take(std::find_if_not(rest_.begin(), rest_.end(), is_word) - rest_.begin()));
      } else {
        const std::string_view two = rest_.substr(0, 2);
        const bool is_pair =
            two == "//" || two == "**" || two == "==" || two == "!=" || two == "<=" || two == ">=";
        emit(Type::kSymbol, take(is_pair ? 2 : 1));
      }
    }
    emit(Type::kSymbol, closer);
  }

  void number() {
    std::string text;
    const auto digits_after = [&](size_t prefix) {
      if (!is_decimal(peek(prefix))) return false;
      text += take(prefix);
      while (is_decimal(peek()) || (is_decimal(peek(1)) && accept("_"))) text += take(1);
      return true;
    };
    // In rows.0.1 both numbers are indices.
    const bool is_index = lexemes_.back().type == Type::kSymbol && lexemes_.back().text == ".";
    digits_after(0);
    const bool fraction = !is_index && peek() == '.' && digits_after(1);
    const bool exponent = (peek() | 0x20) == 'e' && digits_after(is_among(peek(1), "-+") ? 2 : 1);
    emit(fraction || exponent ? Type::kFloat : Type::kInteger, text);
  }

  void string() {
    const int first_line = line_;
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) fail_at(first_line, "the string is never closed");
      text += accept("\\") ? escape() : std::string(take(1));
    }
    emit(Type::kString, text);
  }

  // Python's escapes. An unknown one keeps its backslash.
  std::string escape() {
    if (accept("\n")) return "";
    if (const size_t i = std::string_view("\\'\"abfnrtv").find(peek()); i != kNowhere) {
      take(1);
      return {"\\'\"\a\b\f\n\r\t\v"[i]};
    }
    if (peek() == 'N') fail_at(line_, "the escape \\N is not supported; use \\u");
    const size_t hex = std::string_view("xuU").find(peek());
    const bool is_octal = hex == kNowhere;
    if (is_octal && !is_among(peek(), "01234567")) return "\\";
    const size_t width = is_octal ? 3 : 2 << hex;
    take(is_octal ? 0 : 1);
    const std::string_view digits = rest_.substr(0, width);
    uint32_t code = 0;
    take(std::from_chars(digits.begin(), digits.end(), code, is_octal ? 8 : 16).ptr - digits.begin());
    const bool is_short = !is_octal && static_cast<size_t>(rest_.data() - digits.data()) < width;
    if (is_short || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      fail_at(line_, "an escape in the string names no character");
    }
    return encode(std::u32string(1, code));
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  if (!is_valid_utf8(source)) fail("the text is not valid UTF-8");
  return Lexer(normalize_lines(source)).run();
}

void fail_at(int line, std::string_view message) { fail("line {}: {}", line, message); }

}  // namespace forerun::jinja
