#include "text/jinja/builtins.h"

#include <algorithm>

#include "base/fail.h"
#include "text/jinja/access.h"
#include "text/jinja/budget.h"
#include "text/jinja/format.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace forerun::jinja {
namespace {

Value to_list(const std::vector<std::string>& texts) { return List(texts.begin(), texts.end()); }

template <Side side>
Value stripped(Input self, Args args) {
  return std::string(strip(self.text(), side, args.bind({{"chars", Value()}})[0].text_or_null()));
}

template <Side from>
Value parts(Input self, Args args) {
  const List a = args.bind({{"sep", Value()}, {"maxsplit", int64_t{-1}}});
  return to_list(split(self.text(), a[0].text_or_null(), a[1].integer(), from));
}

template <Side from>
Value partition(Input self, Args args) {
  const Value separator = args.bind({{"sep"}})[0];
  const std::vector<std::string> cut = split(self.text(), &separator.text(), 1, from);
  if (cut.size() == 2) return {List{cut[0], separator, cut[1]}, Kind::kTuple};
  return {from == Side::kLeft ? List{self, "", ""} : List{"", "", self}, Kind::kTuple};
}

template <Case to>
Value cased(Input self, Args args) {
  args.bind({});
  return change_case(self.text(), to);
}

template <bool (*test)(char32_t)>
Value consists_of(Input self, Args) {
  return !self.text().empty() && std::ranges::all_of(decode(self.text()), test);
}

bool is_alphanumeric(char32_t point) { return is_letter(point) || is_digit(point); }

// The arguments (needle, start, end) of the methods that search.
struct Search {
  Search(Input self, Args args) {
    const List a = args.bind({{"sub"}, {"start", Value()}, {"end", Value()}});
    needle = a[0];
    window = a[1].is(Kind::kNone) && a[2].is(Kind::kNone) ? self : get_slice(self, a[1], a[2], {});
    if (a[1].is_true()) skipped = get_slice(self, {}, a[1], {}).length();
  }

  Value needle;
  Value window;
  int64_t skipped = 0;
};

template <Side side>
Value has_affix(Input self, Args args) {
  const Search search(self, args);
  const std::string& text = search.window.text();
  for (const Value& affix : search.needle.is(Kind::kTuple) ? search.needle.items() : List(1, search.needle)) {
    spend(affix.own_size());
    if (side == Side::kLeft ? text.starts_with(affix.text()) : text.ends_with(affix.text())) return true;
  }
  return false;
}

template <Side side>
Value without_affix(Input self, Args args) {
  if (!has_affix<side>(self, args).is_true()) return self;
  const size_t size = args.at(0).text().size();
  return self.text().substr(side == Side::kLeft ? size : 0, self.text().size() - size);
}

template <Side from, bool required>
Value position(Input self, Args args) {
  const Search search(self, args);
  const std::string_view text = search.window.text();
  const std::string& needle = search.needle.text();
  const size_t at = from == Side::kLeft ? find_text(text, needle) : find_last_text(text, needle);
  if (at != std::string_view::npos) return search.skipped + count_code_points(text.substr(0, at));
  if (required) fail("the string does not contain {}", repr(search.needle));
  return int64_t{-1};
}

Value count_matches(Input self, Args args) {
  const Search search(self, args);
  if (search.needle.text().empty()) return search.window.length() + 1;
  return int64_t{std::ssize(split(search.window.text(), &search.needle.text(), -1, Side::kLeft))} - 1;
}

Value replace(Input self, Args args) {
  const List a = args.bind({{"old"}, {"new"}, {"count", int64_t{-1}}});
  const std::string& text = self.text();
  const std::string& old = a[0].text();
  const std::string& replacement = a[1].text();
  std::string out;
  size_t copied = 0;
  uint64_t left = a[2].integer();
  for (size_t at = find_text(text, old); at != std::string::npos && left > 0;
       at = find_text(text, old, at + std::max<size_t>(1, old.size()))) {
    if (is_continuation_byte(text[at])) continue;  // the empty string also matches inside a code point
    out.append(text, copied, at - copied).append(replacement);
    check_size(out.size());
    copied = at + old.size();
    --left;
  }
  return out.append(text, copied);
}

Value join(Input self, Args args) {
  const List items = args.bind({{"iterable"}})[0].iterate();
  std::string out;
  for (const Value& item : items) {
    if (&item != items.data()) out += self.text();
    check_size(out.append(item.text()).size());
  }
  return out;
}

const Builtins kStringMethods = {
    {"strip", stripped<Side::kBoth>},
    {"lstrip", stripped<Side::kLeft>},
    {"rstrip", stripped<Side::kRight>},
    {"split", parts<Side::kLeft>},
    {"rsplit", parts<Side::kRight>},
    {"partition", partition<Side::kLeft>},
    {"rpartition", partition<Side::kRight>},
    {"startswith", has_affix<Side::kLeft>},
    {"endswith", has_affix<Side::kRight>},
    {"removeprefix", without_affix<Side::kLeft>},
    {"removesuffix", without_affix<Side::kRight>},
    {"find", position<Side::kLeft, false>},
    {"rfind", position<Side::kRight, false>},
    {"index", position<Side::kLeft, true>},
    {"rindex", position<Side::kRight, true>},
    {"count", count_matches},
    {"replace", replace},
    {"join", join},
    {"lower", cased<Case::kLower>},
    {"upper", cased<Case::kUpper>},
    {"capitalize", cased<Case::kCapitalized>},
    {"title", cased<Case::kTitle>},
    {"isspace", consists_of<is_space>},
    {"isdigit", consists_of<is_digit>},
    {"isalpha", consists_of<is_letter>},
    {"isalnum", consists_of<is_alphanumeric>},
    {"islower", [](Input self, Args) -> Value { return has_case(self.text(), Case::kLower); }},
    {"isupper", [](Input self, Args) -> Value { return has_case(self.text(), Case::kUpper); }},
    {"format", [](Input self, Args args) -> Value { return format_braces(self.text(), args); }},
    {"splitlines",
     [](Input self, Args args) {
       return to_list(split_lines(self.text(), args.bind({{"keepends", false}})[0].is_true()));
     }},
};

Value dict_get(Input self, Args args) {
  const List a = args.bind({{"key"}, {"default", Value()}});
  const Value* value = find(self.entries(), a[0]);
  return value ? *value : a[1];
}

Value dict_values(Input self, Args) {
  List values;
  for (const auto& entry : self.entries()) values.push_back(entry.second);
  return {std::move(values), Kind::kView};
}

Value dict_items(Input self, Args) {
  List pairs;
  for (const auto& [key, value] : self.entries()) pairs.emplace_back(List{key, value}, Kind::kTuple);
  return {std::move(pairs), Kind::kView};
}

Value same(Input self, Args) { return self; }

const Builtins kDictMethods = {
    {"get", dict_get},       {"keys", [](Input self, Args) { return Value(self.iterate(), Kind::kView); }},
    {"values", dict_values}, {"items", dict_items},
    {"copy", same},
};

Value list_index(Input self, Args args) {
  const Search search(self, args);
  for (int64_t i = 0; i < search.window.length(); ++i) {
    if (equal(search.window.items()[i], search.needle)) return search.skipped + i;
  }
  fail("the list does not contain {}", repr(search.needle));
}

Value list_count(Input self, Args args) {
  return int64_t{
      std::ranges::count_if(self.items(), [&](const Value& item) { return equal(item, args.at(0)); })};
}

const Builtins kListMethods = {{"index", list_index}, {"count", list_count}, {"copy", same}};

Builtin find_method(Input self, std::string_view name) {
  const auto search = [&](const Builtins& methods) {
    return methods.contains(name) ? methods.at(name) : nullptr;
  };
  if (self.is(Kind::kString)) return search(kStringMethods);
  if (self.is(Kind::kDict)) return search(kDictMethods);
  return self.is_array() ? search(kListMethods) : nullptr;
}

}  // namespace

bool has_method(const Value& self, std::string_view name) { return find_method(self, name) != nullptr; }

bool changes_receiver(const Value& self, std::string_view name) {
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
  };
  if (self.is(Kind::kDict)) return among({"clear", "pop", "popitem", "setdefault", "update"});
  return self.is(Kind::kList) &&
         among({"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"});
}

Value call_method(const Value& self, std::string_view name, const Arguments& arguments) {
  const Builtin method = find_method(self, name);
  if (!method) self.refuse(fmt::format("a value with the method '{}'", name));
  return method(self, arguments);
}

}  // namespace forerun::jinja
