#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace forerun::jinja {

class Object;
class Value;
struct Arguments;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // in order of insertion; keys are distinct

enum class Kind {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kHugeInt,  // the digits of a JSON integer beyond int64_t, good only for printing
  kString,
  kList,
  kTuple,
  kView,       // a dict's keys(), values() or items(): has a length but no indices
  kGenerator,  // from a filter such as select: true even when empty, and can be read once
  kDict,
  kMethod,  // a bound method; its items are the receiver and the method's name
  kObject,
};

// A Python value. Copies share their contents. Only generators and objects ever change.
class Value {
 public:
  Value();  // None
  Value(bool value);
  Value(int64_t value);
  Value(double value);
  Value(std::string text, Kind kind = Kind::kString);
  Value(const char* text);
  Value(List items, Kind kind = Kind::kList);
  Value(Dict entries);
  Value(std::shared_ptr<Object> object);
  // `reason` is the error message if the value is used.
  static Value undefined(std::string reason);
  // Jinja's Markup: a string that escapes for HTML whatever is added to it.
  static Value markup(std::string text);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::kBool) || is(Kind::kInt); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool is_array() const { return is(Kind::kList) || is(Kind::kTuple); }
  bool is_markup() const { return is(Kind::kString) && integer_ != 0; }
  bool is_iterable() const;
  bool is_true() const;
  const char* type_name() const;

  // These fail on a value of another type.
  int64_t integer() const;
  double real() const;
  const std::string& text() const;
  const List& items() const;
  const Dict& entries() const;
  Object& object() const;
  const std::string* text_or_null() const { return is(Kind::kNone) ? nullptr : &text(); }
  void require_defined() const;
  [[noreturn]] void refuse(std::string_view expected) const;

  int64_t length() const;
  // The items that a for loop visits, up to `limit`. For a generator, this consumes them.
  List iterate(size_t limit = SIZE_MAX) const;
  // The shallow size in bytes (the string, or the handles to the items): the cost of making the value.
  size_t own_size() const;
  // The deep size in bytes, as if nothing were shared: the cost of printing or comparing the value.
  size_t full_size() const { return sizeof(Value) + size_; }

 private:
  void contain(const Value& item);

  Kind kind_ = Kind::kNone;
  uint32_t depth_ = 0;
  size_t size_ = 0;
  int64_t integer_ = 0;  // also a float's bits, or a string's markup flag
  std::shared_ptr<void> contents_;
};

// A value with identity: a namespace, a loop, a macro or a function.
class Object {
 public:
  virtual ~Object() = default;
  virtual const char* type_name() const = 0;
  virtual bool is_callable() const { return false; }
  virtual Value attribute(const std::string& name);
  virtual void assign(const std::string& name, const Value& value);
  virtual Value call(const Arguments& arguments);
};

bool equal(const Value& a, const Value& b);
const Value* find(const Dict& dict, const Value& key);
// Fails for what Python cannot hash.
void check_key(const Value& key);
void put(Dict& dict, const Value& key, const Value& value);

// Throws if `count` * `bytes` exceeds kMaxValueBytes, the limit for one value and for the output.
void check_size(size_t bytes, size_t count = 1);

}  // namespace forerun::jinja
