#pragma once

#include "text/jinja/arguments.h"

namespace forerun::jinja {

class Namespace;

// The functions that every template can call, for one rendering.
class Globals {
 public:
  Globals();
  Globals(const Globals&) = delete;
  Globals& operator=(const Globals&) = delete;
  // Empties the namespaces, which may refer to each other in cycles.
  ~Globals();

  const Dict& functions() const { return functions_; }

 private:
  Dict functions_;
  std::vector<std::shared_ptr<Namespace>> namespaces_;
};

}  // namespace forerun::jinja
