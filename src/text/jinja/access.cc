#include "text/jinja/access.h"

#include <algorithm>

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace forerun::jinja {
namespace {

template <class Sequence>
Sequence slice(const Sequence& all, const Value& start, const Value& stop, const Value& step) {
  const int64_t size = std::ssize(all);
  const int64_t stride = step.is(Kind::kNone) ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) fail("the step of a slice cannot be zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto place = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Kind::kNone)) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), low, high);
  };
  const int64_t end = place(stop, stride > 0 ? high : low);
  Sequence part;
  for (int64_t i = place(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end; i += stride) {
    part.push_back(all[i]);
  }
  return part;
}

}  // namespace

Value get_attribute(const Value& owner, const std::string& name) {
  owner.require_defined();
  if (owner.is(Kind::kObject)) return owner.object().attribute(name);
  if (changes_receiver(owner, name)) {
    return Value::undefined(fmt::format("a template may not change a {} with '{}'", owner.type_name(), name));
  }
  if (has_method(owner, name)) return {List{owner, name}, Kind::kMethod};
  if (const Value* value = owner.is(Kind::kDict) ? find(owner.entries(), name) : nullptr) return *value;
  return Value::undefined(fmt::format("the {} has no attribute '{}'", owner.type_name(), name));
}

Value get_item(const Value& owner, const Value& key) {
  owner.require_defined();
  if (const Value* value = owner.is(Kind::kDict) ? find(owner.entries(), key) : nullptr) return *value;
  if (key.is(Kind::kString)) return get_attribute(owner, key.text());
  if (key.is_integral() && (owner.is_array() || owner.is(Kind::kString))) {
    const int64_t size = owner.length();
    const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index >= 0 && index < size) {
      return owner.is_array() ? owner.items()[index] : encode(decode(owner.text()).substr(index, 1));
    }
  }
  return Value::undefined(
      fmt::format("the {} has no item {}", owner.type_name(), key.is_number() ? repr(key) : key.type_name()));
}

Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  if (owner.is(Kind::kString)) return encode(slice(decode(owner.text()), start, stop, step));
  if (!owner.is_array()) owner.refuse("a string or a list to slice");
  return {slice(owner.items(), start, stop, step), owner.kind()};
}

}  // namespace forerun::jinja
