#pragma once

#include <string>

#include "forerun/request.h"
#include "io/fields.h"

namespace forerun::server {

// The request's settings, which a response repeats with every field that Open Responses requires. Tools and
// instructions can be large, so they are kept once, as JSON text.
class ResponseSettings {
 public:
  explicit ResponseSettings(const Fields& body);

  // Adds how the request is sampled, and returns the JSON object.
  std::string finish(const SamplingParams& sampling) &&;

 private:
  void add(const char* key, const Json& value);

  std::string text_;
};

}  // namespace forerun::server
