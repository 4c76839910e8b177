#include "text/json_schema/strings.h"

#include "base/fail.h"
#include "text/automaton/regex.h"

namespace forerun::json_schema {
namespace {

// RFC 3986's alternatives, by the number of groups after "::".
std::string ipv6_pattern(const std::string& ipv4) {
  const std::string group = "[0-9a-fA-F]{1,4}";
  const std::string last_two = fmt::format("({0}:{0}|{1})", group, ipv4);
  std::string pattern = fmt::format("({}:){{6}}{}", group, last_two);
  for (int after = 0; after <= 7; ++after) {
    pattern += after == 7 ? "|::" : fmt::format("|(({0}:){{0,{1}}}{0})?::", group, 6 - after);
    if (after > 0) pattern += after == 1 ? group : fmt::format("({}:){{{}}}{}", group, after - 2, last_two);
  }
  return "(" + pattern + ")";
}

// A regex for each `format`. It matches only valid strings, though not every rare spelling.
std::map<std::string, std::string> format_patterns() {
  const std::string leap_year = R"((\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00))";
  const std::string date = R"((?!0000)(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
                           "(0[13578]|1[02])-31)|" +
                           leap_year + "-02-29)";
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
  const std::string host = fmt::format(R"({0}(\.{0})*)", label);
  const std::string email = fmt::format(R"({0}(\.{0})*@{1}(\.{1})+)", R"([\w!#$%&'*+/=?^`{|}~-]+)", label);
  const std::string ipv4 = fmt::format(R"({0}(\.{0}){{3}})", R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))");
  const std::string ipv6 = ipv6_pattern(ipv4);
  const auto letter = [](const char* more) {
    return fmt::format(R"(([\w.~!$&'()*+,;={}-]|%[0-9a-fA-F]{{2}}))", more);
  };
  const std::string authority =
      fmt::format(R"(//({}*@)?({}*|\[{}\])(:\d*)?(/{}*)?)", letter(":"), letter(""), ipv6, letter(":@/"));
  const std::string ending = fmt::format(R"((\?{0}*)?(#{0}*)?)", letter(":@/?"));
  const std::string uri = fmt::format("[a-zA-Z][a-zA-Z0-9+.-]*:({}|/?({}{}*)?){}", authority, letter(":@"),
                                      letter(":@/"), ending);
  const std::string reference = fmt::format("{0}|({1}|/({2}{3}*)?|{4}+(/{3}*)?)?{5}", uri, authority,
                                            letter(":@"), letter(":@/"), letter("@"), ending);
  const std::string pointer = "(/([^/~]|~[01])*)*";
  return {{"date", date},
          {"time", time},
          {"date-time", date + "T" + time},
          {"duration", R"(P(\d+W|(?!$)(\d+Y)?(\d+M)?(\d+D)?(T(?!$)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?))"},
          {"email", email},
          {"idn-email", email},
          {"hostname", "(?=.{1,253}$)" + host},
          {"idn-hostname", "(?=.{1,253}$)" + host},
          {"ipv4", ipv4},
          {"ipv6", ipv6},
          {"uri", uri},
          {"iri", uri},
          {"uri-reference", reference},
          {"iri-reference", reference},
          {"uri-template",
           fmt::format(R"(([\w!#$&()*+,./:;=?@\[\]~-]|%[0-9a-fA-F]{{2}}|\{{[+#./;?&]?{0}(,{0})*\}})*)",
                       R"(\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?)")},
          {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
          {"json-pointer", pointer},
          {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"}};
}

}  // namespace

automaton::Expr strings(const Term& term, automaton::Alphabet& alphabet, Gaps& gaps) {
  static const std::map<std::string, std::string> formats = format_patterns();
  automaton::Expressions& e = alphabet.expressions();
  std::vector<automaton::Expr> constraints{
      e.repeat(alphabet.any(), term.lower_bound("minLength"), term.upper_bound("maxLength"))};
  for (const Json* pattern : term.all("pattern")) {
    try {
      constraints.push_back(
          compile_regex(pattern->get<std::string>(), alphabet, automaton::RegexMode::kSearch));
    } catch (const automaton::RegexError& error) {
      gaps.insert(fmt::format("the pattern {:.80}, since {}", dump_json(*pattern), error.what()));
    }
  }
  const automaton::Expr without_formats = e.all_of(constraints);
  // A format that JSON Schema does not define, such as pydantic's "path", is an annotation.
  for (const Json* format : term.all("format")) {
    const auto found = formats.find(format->get<std::string>());
    if (found != formats.end()) constraints.push_back(compile_regex(found->second, alphabet));
    if (*format == "regex") gaps.insert("the format \"regex\"");
  }
  const automaton::Expr all = e.all_of(constraints);
  if (all != automaton::kNothing || without_formats == all || term.all("pattern").empty()) return all;
  // zod gives a time without a zone the format `time`, which needs one. Its pattern says what was meant.
  gaps.insert("a format that contradicts its pattern");
  return without_formats;
}

}  // namespace forerun::json_schema
