// The precompiled header of FORERUN_QUICK builds: the standard and third-party headers that most folders use.
#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <variant>
#include <vector>

// Instantiates the JSON templates that most folders call, so that those are precompiled too.
inline std::string precompiled_json(const char* text) {
  return nlohmann::ordered_json::parse(text).dump() + nlohmann::json::parse(text).dump();
}
