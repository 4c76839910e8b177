#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/bf16.h"
#include "base/notices.h"

namespace forerun {

// Fills `count` rows from `first` on. Several threads may call it at once.
using RowReader = std::function<void(int first, int count, Bf16* rows)>;

// A model's tensors by name. Asking for one that is missing or has another shape is an error that names it.
class Tensors {
 public:
  virtual ~Tensors() = default;

  // For tensors that may be absent.
  virtual bool has(const std::string& name) const = 0;
  virtual RowReader matrix(const std::string& name, int rows, int cols) = 0;
  virtual std::vector<float> vector(const std::string& name, int size) = 0;
  virtual std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) = 0;
  virtual std::vector<std::int64_t> integers(const std::string& name) = 0;
  // Call when the model has all it wants.
  virtual void account_for_the_rest() const {}
};

// A drafter that misses a tensor only guesses badly, so none of its tensors may go unused. Its matrices may
// also be int8, with a float scale for each output in NAME_scale.
enum class Role { kTarget, kDrafter };

// From a folder's safetensors files, in bf16, fp16 or fp32.
std::unique_ptr<Tensors> open_stored_tensors(const std::filesystem::path& folder, Role role,
                                             const Notify& notify);

// Matrices scaled by 1 / sqrt(cols), and vectors around 1 for norms and 0 for biases.
std::unique_ptr<Tensors> make_random_tensors(std::uint64_t seed, bool with_head);

}  // namespace forerun
