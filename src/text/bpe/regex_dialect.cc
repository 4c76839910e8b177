#include "text/bpe/regex_dialect.h"

#include <algorithm>
#include <vector>

#include "base/ascii.h"
#include "base/fail.h"
#include "io/blanks.h"

namespace forerun::bpe {
namespace {

// Oniguruma's \w. Outside a class it also takes the superscripts and fractions of Latin-1.
constexpr std::string_view kWord = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
constexpr std::string_view kLatin1Word = R"(\xB2\xB3\xB9\xBC-\xBE)";

class Rewriter {
 public:
  explicit Rewriter(std::string_view expression) : expression_(expression), rest_(expression) {}

  std::string rewrite() {
    while (!rest_.empty()) {
      if (take("\\")) {
        escape();
      } else if (in_class_) {
        class_member();
      } else {
        outside_class();
      }
    }
    return out_;
  }

 private:
  bool take(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  bool copy(std::string_view prefix) {
    if (!take(prefix)) return false;
    out_ += prefix;
    return true;
  }

  std::string_view take_bytes(size_t count) {
    if (count > rest_.size()) refuse("an unfinished escape");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  void outside_class() {
    if (copy("[")) {
      in_class_ = true;
      copy("^");
      copy("]");  // a ] right after [ or [^ is a literal
    } else if (copy("(")) {
      group();
    } else if (copy(")")) {
      if (ignores_case_.size() > 1) ignores_case_.pop_back();
    } else if (!interval()) {
      literal();
    }
  }

  void class_member() {
    if (rest_.starts_with("[")) refuse("a class inside a class");
    if (rest_.starts_with("&&")) refuse("the class intersection &&");
    if (copy("]")) {
      in_class_ = false;
    } else {
      literal();
    }
  }

  // Refuses multi-character case folding ("ß" to "ss", ligatures to letters), which only Oniguruma does.
  void literal() {
    if (ignores_case_.back()) {
      const std::string pair = in_lower_case(std::string(rest_.substr(0, 2)));
      const bool folded = pair == "ss" || pair == "st" || pair == "ff" || pair == "fi" || pair == "fl";
      if (folded && !in_class_) refuse(fmt::format("\"{}\" while ignoring case", pair));
      if ((rest_[0] & 0x80) != 0) refuse("a character outside ASCII while ignoring case");
    }
    out_ += take_bytes(1);
  }

  void group() {
    const bool ignores_case = copy("?i:");
    ignores_case_.push_back(ignores_case || ignores_case_.back());
    if (ignores_case) return;
    for (const char* kind : {"?:", "?=", "?!", "?<=", "?<!", "?>"}) {
      if (copy(kind)) return;
    }
    if (rest_.starts_with("?") || rest_.starts_with("*")) refuse("a group with options or a name");
  }

  bool interval() {
    if (!rest_.starts_with("{")) return false;
    const size_t close = rest_.find_first_not_of("0123456789,", 1);
    if (close == std::string_view::npos || rest_[close] != '}') return false;
    const std::string_view bounds = rest_.substr(1, close - 1);
    const auto commas = std::ranges::count(bounds, ',');
    if (bounds.empty() || bounds == "," || commas > 1) return false;
    rest_.remove_prefix(close + 1);
    // To Oniguruma these suffixes repeat the repetition; to PCRE2 they make it possessive or lazy.
    if (rest_.starts_with("+") || (commas == 0 && rest_.starts_with("?"))) refuse("a repeated {} interval");
    out_ += fmt::format("{{{}{}}}", bounds.starts_with(",") ? "0" : "", bounds);
    return true;
  }

  void escape() {
    const char name = take_bytes(1)[0];
    if (ignores_case_.back() && is_among(name, "pPux")) refuse(fmt::format("\\{} while ignoring case", name));
    if (name == 's' || name == 'S') {
      // PCRE2's own \s also takes U+180E.
      out_ += name == 's' ? R"(\p{White_Space})" : R"(\P{White_Space})";
    } else if (name == 'w' && in_class_) {
      out_ += kWord;
    } else if ((name == 'w' || name == 'W') && !in_class_) {
      out_ += fmt::format("[{}{}{}]", name == 'W' ? "^" : "", kWord, kLatin1Word);
    } else if (name == 'p' || name == 'P') {
      property(name);
    } else if (name == 'u') {
      out_ += fmt::format("\\x{{{}}}", take_bytes(4));
    } else if (name == 'v') {
      out_ += "\\x0B";
    } else if (name == 'x' && copy_code_point()) {
      return;
    } else if ((name & 0x80) != 0 || !std::isalnum(name) || is_among(name, "dDtnrfaeAzZ")) {
      out_ += {'\\', name};
    } else {
      refuse(fmt::format("\\{}", name));
    }
  }

  // Copies a \x escape, unless it is unbraced and 0x80 or more: a byte to Oniguruma, a code point to PCRE2.
  bool copy_code_point() {
    const bool braced = rest_.starts_with("{");
    if (!braced && (rest_.empty() || !is_among(rest_[0], "01234567"))) return false;
    out_ += "\\x";
    if (braced) out_ += braced_text();
    return true;
  }

  std::string_view braced_text() {
    const size_t close = rest_.find('}');
    if (!rest_.starts_with("{") || close == std::string_view::npos) refuse("an escape without its braces");
    return take_bytes(close + 1);
  }

  // Translates \p{...}. A name longer than two letters is a script. Without "sc:", PCRE2 would add characters
  // that scripts share, such as "。" for Han. With it, PCRE2 also refuses any name that is not a script.
  void property(char escape) {
    std::string_view name = braced_text().substr(1);
    name.remove_suffix(1);
    const bool negated = name.starts_with("^");
    if (negated) name.remove_prefix(1);
    const bool is_script = name.size() > 2 || name == "Yi";
    out_ += fmt::format("\\{}{{{}{}{}}}", escape, negated ? "^" : "", is_script ? "sc:" : "", name);
  }

  [[noreturn]] void refuse(std::string_view what) const {
    fail("the regular expression {} uses {}, which is not supported", expression_, what);
  }

  std::string_view expression_;
  std::string_view rest_;
  std::string out_;
  bool in_class_ = false;
  std::vector<bool> ignores_case_{false};  // for the whole expression, then for each open group
};

}  // namespace

std::string oniguruma_to_pcre2(std::string_view expression) { return Rewriter(expression).rewrite(); }

}  // namespace forerun::bpe
