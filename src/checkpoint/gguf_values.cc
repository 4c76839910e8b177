#include "checkpoint/gguf_values.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/fail.h"
#include "checkpoint/gguf_blocks.h"
#include "checkpoint/tensors.h"

namespace forerun {
namespace {

constexpr std::array<std::string_view, 3> kGgufFloats{"F32", "F16", "BF16"};

// Drops the outer dimensions of size 1, which GGUF files may leave out.
std::vector<std::int64_t> squeezed(std::vector<std::int64_t> shape) {
  shape.erase(std::remove(shape.begin(), shape.end() - 1, 1), shape.end() - 1);
  return shape;
}

// A scalar or a vector may be stored in any shape, as Mamba's vectors are in a column or in a row for each
// group.
bool has_shape(const gguf::Tensor& tensor, const std::vector<std::int64_t>& shape) {
  return shape.size() <= 1 ? elements_in(tensor.shape) == elements_in(shape)
                           : squeezed(tensor.shape) == squeezed(shape);
}

const BlockCoding* coding_of(const gguf::Tensor& tensor) {
  const auto found = std::ranges::find(block_codings(), tensor.type.name, &BlockCoding::type);
  return found == block_codings().end() ? nullptr : &*found;
}

// `start` and `count` are in values, and must cover whole blocks.
std::vector<std::uint8_t> read_blocks(const gguf::File& file, const gguf::Tensor& tensor, std::size_t start,
                                      std::size_t count) {
  const gguf::Type& type = tensor.type;
  std::vector<std::uint8_t> bytes(count / type.block_values * type.block_bytes);
  file.read(tensor, start / type.block_values * type.block_bytes, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::vector<float> read_float_range(const gguf::File& file, const gguf::Tensor& tensor, std::size_t start,
                                    std::size_t count) {
  const std::vector<std::uint8_t> bytes = read_blocks(file, tensor, start, count);
  std::vector<float> values(count);
  if (const BlockCoding* coding = coding_of(tensor)) {
    CodeBuffer buffer(count);
    coding->decode(bytes, buffer.rows());
    for (std::size_t i = 0; i < count; ++i) values[i] = buffer.value(i);
  } else if (tensor.type.name == "F32") {
    std::memcpy(values.data(), bytes.data(), bytes.size());
  } else {
    const bool ieee = tensor.type.name == "F16";
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint16_t half = bytes[2 * i] | bytes[2 * i + 1] << 8;
      values[i] = ieee ? half_to_float(half) : to_float({half});
    }
  }
  return values;
}

}  // namespace

void refuse_missing_tensor(const gguf::File& file, const std::string& name) {
  fail("{} lacks the tensor {}, which its metadata calls for; download or convert it again", file.name(),
       name);
}

void refuse_unused_tensor(const gguf::File& file, const std::string& name) {
  fail("{} has the tensor {}, for which its metadata has no place; use the model's safetensors", file.name(),
       name);
}

const gguf::Tensor& require_tensor(const gguf::File& file, const std::string& name,
                                   const std::vector<std::int64_t>& shape) {
  const gguf::Tensor* tensor = file.find(name);
  if (tensor == nullptr) refuse_missing_tensor(file, name);
  if (!has_shape(*tensor, shape))
    fail("{}: {} has the shape [{}], but the metadata implies [{}]; download or convert it again",
         file.name(), name, fmt::join(tensor->shape, ", "), fmt::join(shape, ", "));
  return *tensor;
}

void require_weights(const gguf::File& file, const std::string& name, const gguf::Tensor& tensor) {
  if (coding_of(tensor) != nullptr || std::ranges::count(kGgufFloats, tensor.type.name) > 0) return;
  std::vector<std::string_view> supported(kGgufFloats.begin(), kGgufFloats.end());
  for (const BlockCoding& coding : block_codings()) supported.push_back(coding.type);
  fail("{}: {} is stored as {}, which is not supported; use a file with only these types: {}", file.name(),
       name, tensor.type.name, fmt::join(supported, ", "));
}

std::vector<float> read_gguf_floats(const gguf::File& file, const gguf::Tensor& tensor) {
  return read_float_range(file, tensor, 0, elements_in(tensor.shape));
}

MatrixSource read_gguf_matrix(const gguf::File& file, const gguf::Tensor& tensor) {
  const auto cols = static_cast<int>(tensor.shape.back());
  const auto rows = static_cast<int>(elements_in(tensor.shape) / cols);
  const std::size_t width = cols;
  if (const BlockCoding* coding = coding_of(tensor)) {
    const CodeReader read = [=, &file, &tensor](int first, int count, CodeRows out) {
      coding->decode(read_blocks(file, tensor, first * width, count * width), out);
    };
    return {.rows = rows, .cols = cols, .values = widened(read, cols), .codes = {{coding->format, read}}};
  }
  return {rows, cols, [=, &file, &tensor](int first, int count, Bf16* out) {
            const std::span target(out, count * width);
            if (tensor.type.name == "BF16")
              return file.read(tensor, first * width * sizeof(Bf16), std::as_writable_bytes(target));
            std::ranges::transform(read_float_range(file, tensor, first * width, target.size()), out,
                                   to_bf16);
          }};
}

void note_rounding(const gguf::Tensor& tensor, const Notify& notify) {
  if (tensor.type.name == "F16" || tensor.type.name == "F32")
    notify(fmt::format("weights that are stored as {} are rounded to bf16", tensor.type.name));
}

}  // namespace forerun
