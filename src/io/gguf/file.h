#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "io/descriptor.h"
#include "io/fields.h"

namespace forerun::gguf {

// A GGML tensor type. A row is a whole number of blocks.
struct Type {
  std::uint32_t id;
  std::string_view name;
  int block_values;
  int block_bytes;
};

// `bytes` agrees with the type and the shape, and lies inside the file.
struct Tensor {
  Type type;
  std::vector<std::int64_t> shape;  // outermost first, which is the reverse of the file's order
  std::uint64_t bytes = 0;
  std::size_t part = 0;      // which file of a split model
  std::uint64_t offset = 0;  // from the start of that file
};

// A list in the metadata. The vocabulary's are long, so they stay in the file until they are asked for.
struct List {
  std::uint32_t kind;
  std::uint64_t count;
  std::uint64_t offset;
};

// Whether `path` is a regular file with GGUF's extension or magic bytes.
bool is_file(const std::filesystem::path& path);

// Called with a byte range of the file just before that range is read.
using BeforeRead = std::function<void(std::uint64_t offset, std::uint64_t count)>;

// Validates the header of one file and returns its tensors. The file must have its full size but may be
// sparse, if `before_read` fills in the bytes.
std::map<std::string, Tensor> scan_header(const Descriptor& file, const BeforeRead& before_read);

// A GGUF file, with the other parts if it is the first of several. Opening checks every header and reads no
// tensor.
class File {
 public:
  explicit File(const std::filesystem::path& path);

  std::string name() const { return parts_[0].path().string(); }

  Fields metadata() const { return {*metadata_, name() + ": "}; }
  // Empty if there is no such list. The strings may be any bytes.
  std::vector<std::string> strings(const std::string& key) const;
  std::vector<double> numbers(const std::string& key) const;
  std::vector<std::int64_t> integers(const std::string& key) const;  // exact, also beyond 2^53

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  const Tensor* find(const std::string& name) const;
  // Thread-safe.
  void read(const Tensor& tensor, std::uint64_t byte_offset, std::span<std::byte> out) const;

 private:
  const List* find_list(const std::string& key, bool of_strings) const;

  std::vector<Descriptor> parts_;
  std::shared_ptr<const Json> metadata_;
  std::map<std::string, List> lists_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace forerun::gguf
