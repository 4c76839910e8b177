#pragma once

#include "text/jinja/value.h"

namespace forerun::jinja {

// `owner.name` prefers a method to a key, and `owner[key]` a key to a method. A miss gives undefined.
Value get_attribute(const Value& owner, const std::string& name);
Value get_item(const Value& owner, const Value& key);

// `owner[start:stop:step]`, with None for what is left out.
Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace forerun::jinja
