#include "text/jinja/builtins.h"

#include <algorithm>

#include "base/fail.h"
#include "text/jinja/access.h"
#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace forerun::jinja {
namespace {

// Charges the budget what the evaluator would for calling a filter or a test.
void charge_call(Input input, Args args) {
  spend(kStepWork + input.own_size());
  for (const Value& value : args.positional) spend(kItemWork + value.own_size());
  for (const auto& [name, value] : args.named) spend(kItemWork + value.own_size());
}

// Follows a path such as "function.name" or "0". None is the empty path.
Value follow(Value item, const Value& path, const Value& fallback = {}) {
  if (path.is(Kind::kNone)) return item;
  for (const Value& part :
       path.is(Kind::kString) ? call_method(path, "split", {{"."}}).iterate() : List(1, path)) {
    const bool is_index = part.is(Kind::kString) && call_method(part, "isdigit").is_true();
    spend(kStepWork);
    item = get_item(item, is_index ? apply_filter("int", part, {}) : part);
    if (item.is(Kind::kUndefined) && !fallback.is(Kind::kNone)) item = fallback;
  }
  return item;
}

List keys_of(const List& items, const Value& path, const Value& case_sensitive) {
  List keys;
  for (const Value& item : items) {
    const Value key = follow(item, path);
    keys.push_back(key.is(Kind::kString) && !case_sensitive.is_true() ? change_case(key.text(), Case::kLower)
                                                                      : key);
  }
  return keys;
}

Value map(Input input, Args args) {
  // Each "map" among the arguments would add a level of recursion.
  if (args.positional.size() > 16) fail("map has {} arguments; the maximum is 16", args.positional.size());
  List out;
  size_t size = 0;
  for (const Value& item : input.is_true() ? input.iterate() : List()) {
    charge_call(item, args);
    if (args.positional.empty()) {
      const List a = args.bind({{"attribute"}, {"default", Value()}});
      out.push_back(follow(item, a[0], a[1]));
    } else {
      out.push_back(apply_filter(args.at(0).text(), item, args.after(1)));
    }
    check_size(size += out.back().full_size());
  }
  return {std::move(out), Kind::kGenerator};
}

// select, reject, selectattr and rejectattr. Arguments: a path if `by_attribute`, then an optional test.
template <bool wanted, bool by_attribute>
Value select(Input input, Args args) {
  const size_t test = by_attribute ? 1 : 0;
  const Arguments rest = args.after(test + 1);
  List out;
  for (const Value& item : input.is_true() ? input.iterate() : List()) {
    const Value subject = by_attribute ? follow(item, args.at(0)) : item;
    charge_call(subject, rest);
    const bool passes =
        args.positional.size() > test ? apply_test(args.at(test).text(), subject, rest) : subject.is_true();
    if (passes == wanted) out.push_back(item);
  }
  return {std::move(out), Kind::kGenerator};
}

Value join(Input input, Args args) {
  const List a = args.bind({{"d", ""}, {"attribute", Value()}});
  List texts = input.iterate();
  for (Value& item : texts) item = str(follow(item, a[1]));
  return call_method(str(a[0]), "join", {List(1, Value(std::move(texts)))});
}

Value sort(Input input, Args args) {
  const List a = args.bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", Value()}});
  const List items = input.iterate();
  const List paths = a[2].is(Kind::kString) ? call_method(a[2], "split", {{","}}).iterate() : List(1, a[2]);
  List keys;
  for (const Value& item : items) {
    List key;
    for (const Value& path : paths) key.push_back(keys_of(List(1, item), path, a[1])[0]);
    keys.emplace_back(std::move(key));
  }
  return sort_by(items, keys, a[0].is_true());
}

Value sort_dict(Input input, Args args) {
  const List a = args.bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
  const std::string& by = a[1].text();
  if (by != "key" && by != "value") fail("dictsort sorts by 'key' or 'value', not by '{}'", by);
  const List pairs = call_method(input, "items").iterate();
  return sort_by(pairs, keys_of(pairs, int64_t{by == "value"}, a[0]), a[2].is_true());
}

Value unique(Input input, Args args) {
  const List a = args.bind({{"case_sensitive", false}, {"attribute", Value()}});
  const List items = input.iterate();
  const List keys = keys_of(items, a[1], a[0]);
  Dict seen;
  List out;
  for (size_t i = 0; i < items.size(); ++i) {
    put(seen, keys[i], {});
    if (seen.size() > out.size()) out.push_back(items[i]);
  }
  return {std::move(out), Kind::kGenerator};
}

Value head(const List& items) { return items.empty() ? Value::undefined("the sequence is empty") : items[0]; }

template <bool largest>
Value extreme(Input input, Args args) {
  const List a = args.bind({{"case_sensitive", false}, {"attribute", Value()}});
  const List items = input.iterate();
  return head(sort_by(items, keys_of(items, a[1], a[0]), largest));
}

Value sum(Input input, Args args) {
  const List a = args.bind({{"attribute", Value()}, {"start", int64_t{0}}});
  Value total = a[1];
  for (const Value& item : input.iterate()) total = calculate("+", total, follow(item, a[0]));
  return total;
}

List backwards(Input input) {
  List items = input.iterate();
  std::reverse(items.begin(), items.end());
  return items;
}

Value reverse(Input input, Args) {
  if (input.is(Kind::kString)) return get_slice(input, {}, {}, int64_t{-1});
  // Python cannot read a generator backwards, so Jinja makes a list of it.
  return {backwards(input), input.is(Kind::kGenerator) ? Kind::kList : Kind::kGenerator};
}

Value pairs(Input input, Args) {
  return {input.is(Kind::kUndefined) ? List() : call_method(input, "items").iterate(), Kind::kGenerator};
}

}  // namespace

const Builtins kSequenceFilters = {
    {"list", [](Input input, Args) { return Value(input.iterate()); }},
    {"items", pairs},
    {"first", [](Input input, Args) { return head(input.iterate(1)); }},
    {"last", [](Input input, Args) { return head(backwards(input)); }},
    {"join", join},
    {"map", map},
    {"select", select<true, false>},
    {"reject", select<false, false>},
    {"selectattr", select<true, true>},
    {"rejectattr", select<false, true>},
    {"sort", sort},
    {"dictsort", sort_dict},
    {"unique", unique},
    {"reverse", reverse},
    {"min", extreme<false>},
    {"max", extreme<true>},
    {"sum", sum},
};

}  // namespace forerun::jinja
