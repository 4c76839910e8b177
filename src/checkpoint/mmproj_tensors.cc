#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/check.h"
#include "checkpoint/gguf_values.h"
#include "checkpoint/tensors.h"
#include "checkpoint/tower_error.h"
#include "io/gguf/mmproj.h"

namespace forerun {
namespace {

// Reads the vision tower's tensors from an mmproj file, and all others from the model's file.
class MmprojTensors final : public TensorsView {
 public:
  MmprojTensors(std::unique_ptr<Tensors> text, gguf::Mmproj mmproj, Notify notify)
      : TensorsView(*text), text_(std::move(text)), mmproj_(std::move(mmproj)), notify_(std::move(notify)) {}

  bool has(const std::string& name) const override {
    const std::optional<std::string> stored = mmproj_.stored_name(name);
    return stored ? file().find(*stored) != nullptr : stored_.has(name);
  }

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    if (!mmproj_.stored_name(name)) return stored_.matrix(name, shape);
    const gguf::TowerTensor place = mmproj_.locate(name, shape.dims());
    if (place.shape != shape.dims() || place.axes.moves_within(shape.cols))
      return matrix_from_floats(array(name, shape.dims()), shape.cols);  // the stored rows are not its own
    const std::string& stored = place.names[0];
    const gguf::Tensor& tensor = take(stored, place.shape);
    // Converters keep some matrices outside the layers in F32, whatever the file's type is.
    if (stored.starts_with("v.blk.")) note_rounding(tensor, notify_);
    MatrixSource source = require_finite(read_gguf_matrix(file(), tensor), label_of(stored));
    if (place.axes.first == 1) return source;
    return select_rows(std::move(source), shape.rows,
                       [axes = place.axes, cols = std::int64_t{shape.cols}](int row) {
                         return static_cast<int>(axes.stored_index(row * cols) / cols);
                       });
  }

  std::vector<float> vector(const std::string& name, int size) override {
    return mmproj_.stored_name(name) ? array(name, {size}) : stored_.vector(name, size);
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    if (!mmproj_.stored_name(name)) return stored_.array(name, shape);
    const gguf::TowerTensor place = mmproj_.locate(name, shape);
    std::vector<float> stored;
    for (const std::string& part : place.names)
      std::ranges::copy(read_gguf_floats(file(), take(part, place.shape)), std::back_inserter(stored));
    FORERUN_CHECK(std::ssize(stored) == elements_in(shape));
    std::vector<float> values(stored.size());
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = stored[place.axes.stored_index(i)] - place.offset;
    // Gemma 4's clipping bounds, which are scalars, may be infinite.
    if (values.size() == 1 && std::isinf(values[0])) return values;
    return require_finite(std::move(values), label_of(place.names[0]));
  }

  void check_unused() const override {
    stored_.check_unused();
    for (const auto& entry : file().tensors()) {
      if (gguf::Mmproj::is_needed(entry.first) && !taken_.contains(entry.first))
        for_tower([&] { refuse_unused_tensor(file(), entry.first); });
    }
  }

 private:
  const gguf::File& file() const { return mmproj_.file(); }
  std::string label_of(const std::string& stored) const {
    return fmt::format("{}: {}", file().name(), stored);
  }

  const gguf::Tensor& take(const std::string& stored, const std::vector<std::int64_t>& shape) {
    const gguf::Tensor& tensor = require_tensor(file(), stored, shape);
    require_weights(file(), stored, tensor);
    taken_.insert(stored);
    return tensor;
  }

  std::unique_ptr<Tensors> text_;
  gguf::Mmproj mmproj_;
  Notify notify_;
  std::set<std::string> taken_;
};

}  // namespace

std::unique_ptr<Tensors> with_mmproj(std::unique_ptr<Tensors> text, const std::filesystem::path& model,
                                     const std::filesystem::path& mmproj, const Notify& notify) {
  return std::make_unique<MmprojTensors>(std::move(text), gguf::Mmproj(mmproj, gguf::File(model)),
                                         each_once(notify));
}

}  // namespace forerun
