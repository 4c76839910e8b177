#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "base/check.h"

// Serialization for messages between ranks. All ranks run the same build, so values are sent as raw bytes.
namespace forerun {

class WireWriter {
 public:
  WireWriter& operator()(const auto&... values) {
    (put(values), ...);
    return *this;
  }
  const std::string& bytes() const { return bytes_; }

 private:
  template <class T>
  void put(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <class T>
  void put(const std::span<const T>& values) {
    put(values.size());
    bytes_.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  }
  template <class T>
  void put(const std::vector<T>& values) {
    put(std::span(values));
  }

  std::string bytes_;
};

class WireReader {
 public:
  explicit WireReader(const std::string& bytes) : bytes_(bytes.begin(), bytes.end()) {}

  void operator()(auto&... values) { (get(values), ...); }

 private:
  void take(void* to, std::size_t size) {
    FORERUN_CHECK(size <= bytes_.size() - read_);
    std::copy_n(bytes_.data() + read_, size, static_cast<char*>(to));
    read_ += size;
  }
  void get(auto& value) { take(&value, sizeof value); }
  template <class T>
  void get(std::vector<T>& values) {
    std::size_t size = 0;
    get(size);
    values.resize(size);
    take(values.data(), size * sizeof(T));
  }

  std::vector<char> bytes_;
  std::size_t read_ = 0;
};

}  // namespace forerun
