#pragma once

#include <filesystem>
#include <string>

namespace forerun {

// A file, pipe or socket, read from front to back. Every failure throws an Error that names it.
class Input {
 public:
  explicit Input(const std::filesystem::path& path);
  static Input standard();
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input();

  const std::string& name() const { return name_; }

  // Whether read_some() would return without blocking: now, or within `milliseconds`.
  bool ready() const { return wait(0); }
  bool wait(int milliseconds) const;
  // Waits for bytes, and appends them. False at the end of the input.
  bool read_some(std::string& text) const;
  std::string read_all() const;

 private:
  Input(std::string name, int descriptor);
  [[noreturn]] void refuse(int error) const;

  std::string name_;
  int descriptor_;
};

}  // namespace forerun
