#pragma once

#include <nlohmann/json.hpp>

#include "io/files.h"

namespace forerun {

// Whether `line` wraps its request as in an OpenAI Batch file: {"custom_id": ..., "url": ..., "body": ...}.
inline bool is_batch_line(const Json& line) {
  return (line.contains("url") || line.contains("body")) && !line.contains("messages") &&
         !line.contains("prompt");
}

}  // namespace forerun
