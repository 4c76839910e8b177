#pragma once

#include <nlohmann/json.hpp>

#include "io/files.h"

namespace forerun {

// A line of an OpenAI Batch file wraps a request: {"custom_id": ..., "method": "POST", "url": ..., "body":
// ...}.
inline bool is_batch_line(const Json& line) {
  return (line.contains("url") || line.contains("body")) && !line.contains("messages") &&
         !line.contains("prompt");
}

}  // namespace forerun
