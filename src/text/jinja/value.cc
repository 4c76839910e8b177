#include "text/jinja/value.h"

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "text/jinja/budget.h"
#include "text/jinja/strings.h"

namespace forerun::jinja {
namespace {

constexpr uint32_t kMaxDepth = 200;  // printing, comparing and freeing recurse

// Moves `contents` to the heap, and charges the time and memory to the Budget.
template <class Contents>
std::shared_ptr<void> share(Contents contents) {
  struct Allocation {
    Allocation(Contents&& contents, size_t bytes)
        : lease(sizeof(Allocation) + bytes), contents(std::move(contents)) {}
    Lease lease;
    Contents contents;
  };
  const size_t bytes = contents.size() * sizeof(typename Contents::value_type);
  spend(2 * kItemWork + bytes);
  const auto allocation = std::make_shared<Allocation>(std::move(contents), bytes);
  return {allocation, &allocation->contents};
}

}  // namespace

Value::Value() = default;
Value::Value(bool value) : kind_(Kind::kBool), integer_(value) {}
Value::Value(int64_t value) : kind_(Kind::kInt), integer_(value) {}
Value::Value(double value) : kind_(Kind::kFloat), integer_(std::bit_cast<int64_t>(value)) {}
Value::Value(const char* text) : Value(std::string(text)) {}
Value::Value(std::shared_ptr<Object> object) : kind_(Kind::kObject), contents_(std::move(object)) {}

Value::Value(std::string text, Kind kind) : kind_(kind), size_(text.size()) {
  check_size(size_);
  contents_ = share(std::move(text));
}

Value::Value(List items, Kind kind) : kind_(kind) {
  for (const Value& item : items) contain(item);
  contents_ = share(std::move(items));
}

Value::Value(Dict entries) : kind_(Kind::kDict) {
  for (const auto& [key, value] : entries) {
    contain(key);
    contain(value);
  }
  contents_ = share(std::move(entries));
}

Value Value::undefined(std::string reason) { return {std::move(reason), Kind::kUndefined}; }

Value Value::markup(std::string text) {
  Value value(std::move(text));
  value.integer_ = 1;
  return value;
}

void Value::contain(const Value& item) {
  size_ += item.full_size();
  check_size(size_);
  depth_ = std::max(depth_, item.depth_ + 1);
  if (depth_ > kMaxDepth) fail("a value nests deeper than {} levels", kMaxDepth);
}

bool Value::is_iterable() const {
  return is(Kind::kUndefined) || (kind_ >= Kind::kString && kind_ <= Kind::kDict);
}

bool Value::is_true() const {
  if (is(Kind::kUndefined) || is(Kind::kNone)) return false;
  if (is_number()) return real() != 0;
  return is(Kind::kGenerator) || !is_iterable() || size_ > 0;
}

const char* Value::type_name() const {
  static constexpr const char* kNames[] = {"undefined", "None", "bool",  "int",   "float",
                                           "huge int",  "str",  "list",  "tuple", "dict view",
                                           "generator", "dict", "method"};
  return is(Kind::kObject) ? object().type_name() : kNames[static_cast<int>(kind_)];
}

void Value::require_defined() const {
  if (is(Kind::kUndefined)) fail("{}", *static_cast<const std::string*>(contents_.get()));
}

void Value::refuse(std::string_view expected) const {
  require_defined();
  fail("expected {}, found {}", expected, type_name());
}

int64_t Value::integer() const {
  if (!is_integral()) refuse("an integer");
  return integer_;
}

double Value::real() const {
  if (!is_number()) refuse("a number");
  return is(Kind::kFloat) ? std::bit_cast<double>(integer_) : static_cast<double>(integer_);
}

const std::string& Value::text() const {
  if (!is(Kind::kString) && !is(Kind::kHugeInt)) refuse("a string");
  return *static_cast<const std::string*>(contents_.get());
}

const List& Value::items() const {
  if (!is_array() && !is(Kind::kView) && !is(Kind::kMethod)) refuse("a list");
  return *static_cast<const List*>(contents_.get());
}

const Dict& Value::entries() const {
  if (!is(Kind::kDict)) refuse("a dict");
  return *static_cast<const Dict*>(contents_.get());
}

Object& Value::object() const {
  if (!is(Kind::kObject)) refuse("a namespace or a function");
  return *static_cast<Object*>(contents_.get());
}

int64_t Value::length() const {
  if (is(Kind::kUndefined)) return 0;
  if (is(Kind::kString)) return count_code_points(text());
  return is(Kind::kDict) ? std::ssize(entries()) : std::ssize(items());
}

List Value::iterate(size_t limit) const {
  if (!is_iterable()) refuse("something to iterate over");
  List out;
  if (is(Kind::kString)) {
    const std::u32string points = decode(text()).substr(0, limit);
    check_size(sizeof(Value), points.size());
    for (const char32_t point : points) out.emplace_back(encode({&point, 1}));
  } else if (is(Kind::kDict)) {
    for (size_t i = 0; i < std::min(limit, entries().size()); ++i) out.push_back(entries()[i].first);
  } else if (!is(Kind::kUndefined)) {
    List& all = *static_cast<List*>(contents_.get());
    const auto end = all.begin() + std::min(limit, all.size());
    out.assign(all.begin(), end);
    if (is(Kind::kGenerator)) {
      spend(all.size() * kItemWork);
      all.erase(all.begin(), end);
    }
  }
  spend(out.size() * kItemWork);
  return out;
}

size_t Value::own_size() const {
  if (is(Kind::kString)) return size_;
  return is_array() || is(Kind::kDict) ? length() * sizeof(Value) : 0;
}

Value Object::attribute(const std::string& name) {
  return Value::undefined(fmt::format("the {} has no attribute '{}'", type_name(), name));
}

void Object::assign(const std::string& name, const Value&) {
  fail("cannot set '{}' on a {}; use a namespace", name, type_name());
}

Value Object::call(const Arguments&) { fail("cannot call a {}", type_name()); }

bool equal(const Value& a, const Value& b) {
  spend(kItemWork);
  if (a.is_integral() && b.is_integral()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.real() == b.real();
  if (a.kind() != b.kind()) return false;
  switch (a.kind()) {
    case Kind::kUndefined:
    case Kind::kNone:
      return true;
    case Kind::kHugeInt:
    case Kind::kString:
      if (a.text().size() == b.text().size()) spend(a.text().size());
      return a.text() == b.text();
    case Kind::kGenerator:
      return false;
    case Kind::kObject:
      return &a.object() == &b.object();
    case Kind::kDict:
      return a.length() == b.length() && std::ranges::all_of(a.entries(), [&](auto& entry) {
               const Value* other = find(b.entries(), entry.first);
               return other && equal(entry.second, *other);
             });
    default:
      return std::equal(a.items().begin(), a.items().end(), b.items().begin(), b.items().end(), equal);
  }
}

const Value* find(const Dict& dict, const Value& key) {
  for (const auto& entry : dict) {
    if (equal(entry.first, key)) return &entry.second;
  }
  return nullptr;
}

void check_key(const Value& key) {
  if (key.is(Kind::kList) || key.is(Kind::kDict)) fail("a {} cannot be a key", key.type_name());
}

void put(Dict& dict, const Value& key, const Value& value) {
  check_key(key);
  for (auto& entry : dict) {
    if (equal(entry.first, key)) {
      entry.second = value;
      return;
    }
  }
  dict.emplace_back(key, value);
}

void check_size(size_t bytes, size_t count) {
  if (count > 0 && bytes > kMaxValueBytes / count)
    fail("a value or the output exceeds {} MiB", kMaxValueBytes >> 20);
}

}  // namespace forerun::jinja
