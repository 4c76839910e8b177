// The outside headers that most folders parse, for builds that precompile them.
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

// Instantiates what most of them call.
inline std::string precompiled_json(const char* text) {
  return nlohmann::ordered_json::parse(text).dump() + nlohmann::json::parse(text).dump();
}
