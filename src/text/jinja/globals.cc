#include "text/jinja/globals.h"

#include <ctime>

#include "base/fail.h"
#include "text/jinja/budget.h"
#include "text/jinja/print.h"

namespace forerun::jinja {

class Namespace : public Object {
 public:
  const char* type_name() const override { return "namespace"; }
  void assign(const std::string& name, const Value& value) override { put(attributes, name, value); }

  // The sandbox hides names that begin with an underscore.
  Value attribute(const std::string& name) override {
    const Value* value = name.starts_with('_') ? nullptr : find(attributes, name);
    return value ? *value : Object::attribute(name);
  }

  Dict attributes;
  Lease lease;
};

namespace {

constexpr size_t kMaxRange = 100'000;         // as in Jinja's sandbox
constexpr size_t kMaxNamespaces = 1'000'000;  // they all live until the rendering ends

Value range(const Arguments& arguments) {
  List a = arguments.bind({{"start"}, {"stop", Value()}, {"step", int64_t{1}}});
  if (arguments.positional.size() == 1) a[1] = std::exchange(a[0], int64_t{0});
  const int64_t stop = a[1].integer();
  const int64_t step = a[2].integer();
  if (step == 0) fail("the step of a range cannot be zero");
  List numbers;
  for (int64_t i = a[0].integer(); step > 0 ? i < stop : i > stop;) {
    if (numbers.size() == kMaxRange) fail("the range has more than {} items", kMaxRange);
    numbers.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return numbers;
}

// Python's dict(): a dict or pairs, then named arguments.
Dict collect(const Arguments& arguments) {
  const Value source = Arguments{arguments.positional}.bind({{"mapping", Dict()}})[0];
  source.require_defined();
  Dict entries;
  if (source.is(Kind::kDict)) {
    entries = source.entries();
  } else {
    for (const Value& item : source.iterate()) {
      const List pair = item.iterate();
      if (pair.size() != 2) fail("expected a key and a value, found {} items", pair.size());
      put(entries, pair[0], pair[1]);
    }
  }
  for (const auto& [key, value] : arguments.named) put(entries, key, value);
  return entries;
}

Value format_now(const Arguments& arguments) {
  const std::string format = arguments.bind({{"format"}})[0].text();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  check_size(format.size(), 16);
  spend(format.size() * kItemWork);
  std::string text(16 * format.size() + 64, '\0');  // the longest field, %c, is 12 times its own size
  text.resize(std::strftime(text.data(), text.size(), format.c_str(), &local));
  return text;
}

}  // namespace

Globals::Globals() {
  const auto define = [&](const char* name, Callable body) {
    functions_.emplace_back(name, make_callable("function", std::move(body)));
  };
  define("range", range);
  define("dict", collect);
  define("strftime_now", format_now);
  define("raise_exception",
         [](const Arguments& arguments) -> Value { fail("{}", str(arguments.bind({{"message"}})[0])); });
  define("namespace", [this](const Arguments& arguments) {
    if (namespaces_.size() == kMaxNamespaces)
      fail("the template makes more than {} namespaces", kMaxNamespaces);
    const auto made = namespaces_.emplace_back(std::make_shared<Namespace>());
    made->attributes = collect(arguments);
    made->lease.resize(made->attributes.size() * sizeof(Dict::value_type));
    return Value(made);
  });
}

Globals::~Globals() {
  for (const auto& space : namespaces_) space->attributes.clear();
}

}  // namespace forerun::jinja
