#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "checkpoint/gguf_values.h"
#include "checkpoint/tensors.h"
#include "io/gguf/tensor_map.h"

namespace forerun {
namespace {

// Reorders the columns of `count` rows in place. See gguf::Layout::stored_inputs.
template <class T>
void reorder_cols(const std::vector<int>& order, T* rows, int count, std::size_t cols) {
  const std::size_t run = cols / order.size();
  for (int row = 0; row < count; ++row) {
    const std::vector<T> stored(rows, rows + cols);
    for (const int place : order) rows = std::copy_n(&stored[place * run], run, rows);
  }
}

MatrixSource reorder_cols(MatrixSource source, const std::vector<int>& order) {
  const int cols = source.cols;
  source.values = [=, read = std::move(source.values)](int first, int count, Bf16* out) {
    read(first, count, out);
    reorder_cols(order, out, count, cols);
  };
  if (!source.codes) return source;
  source.codes->drop_super_blocks();
  source.codes->read = [=, read = std::move(source.codes->read)](int first, int count, CodeRows out) {
    read(first, count, out);
    reorder_cols(order, out.codes, count, cols);
    for (float* scales : {out.steps, out.lows}) reorder_cols(order, scales, count, cols / kLeastSpan);
  };
  return source;
}

// For a tensor with a gate's rows and then an up projection's, or with those of each expert in turn.
gguf::Layout gate_and_up_layout(std::vector<std::int64_t> shape, bool is_stack) {
  const auto experts = static_cast<int>(is_stack ? shape[0] : 1);
  const auto rows = static_cast<int>(shape[is_stack ? 1 : 0] /= 2);
  return {
      .stored_row = [=](int row) { return (row / rows % 2 * experts + row / rows / 2) * rows + row % rows; },
      .part_shapes = {shape, shape}};
}

// The GGUF tensors behind one Hugging Face tensor. `layout` refers to the concatenation of their rows.
struct GgufParts {
  std::vector<const gguf::Tensor*> tensors;
  gguf::Layout layout;
};

class GgufTensors final : public Tensors {
 public:
  GgufTensors(const std::filesystem::path& path, const Notify& notify, std::string prefix)
      : file_(path),
        prefix_(std::move(prefix)),
        architecture_(gguf::architecture_of(file_)),
        map_(file_),
        config_(architecture_.layout_of != nullptr || !architecture_.reads_mtp ? gguf::config_of(file_)
                                                                               : Json()),
        notify_(notify ? each_once(notify) : [](const std::string&) {}) {
    for (const auto& [name, tensor] : file_.tensors()) {
      if (!may_stay_unused(name) && tensor.type.name != "I32") require_weights(file_, name, tensor);
    }
    if (!architecture_.reads_mtp) set_mtp_aside();
  }

  bool has(const std::string& name) const override {
    const std::string stored = stored_names(name)[0];
    return file_.find(stored) != nullptr || map_.find_merged(stored);
  }
  bool has_any(const std::string& prefix) const override {
    const auto [block, rest] = gguf::block_and_rest(prefix_ + prefix);
    if (std::ranges::count(set_aside_, block) > 0) return false;
    const auto next = file_.tensors().lower_bound(block + rest);
    return next != file_.tensors().end() && next->first.starts_with(block + rest);
  }

  std::vector<std::int64_t> shape_of(const std::string& name) const override {
    const gguf::Tensor* tensor = file_.find(stored_names(name)[0]);
    return tensor != nullptr ? tensor->shape : std::vector<std::int64_t>();
  }

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    const auto [tensors, layout] = take(name, shape.dims());
    std::vector<MatrixSource> parts;
    parts.reserve(tensors.size());
    for (const gguf::Tensor* tensor : tensors) {
      // MoE routers are in F32 in every file, so they get no notice.
      if (stored_names(name)[0].find("ffn_gate_inp") == std::string::npos) note_rounding(*tensor, notify_);
      parts.push_back(read_gguf_matrix(file_, *tensor));
    }
    if (layout.transposes_first) parts = {transpose_each(parts[0], shape.cols), widened(parts[1])};
    MatrixSource source = concat_rows(std::move(parts));
    if (layout.stored_row) source = select_rows(std::move(source), shape.all_rows(), layout.stored_row);
    if (!layout.stored_inputs.empty()) source = reorder_cols(std::move(source), layout.stored_inputs);
    return source;
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    const auto [tensors, layout] = take(name, shape);
    std::vector<float> values;
    for (const gguf::Tensor* tensor : tensors)
      std::ranges::copy(read_gguf_floats(file_, *tensor), std::back_inserter(values));
    if (layout.stored_row) {
      const std::vector<float> stored = values;
      const std::size_t cols = tensors.size() > 1 ? 1 : values.size() / shape[0];
      for (std::size_t i = 0; i < values.size(); ++i)
        values[i] = stored[layout.stored_row(static_cast<int>(i / cols)) * cols + i % cols];
    }
    if (layout.original == nullptr) return values;
    for (float& value : values) {
      value = layout.original(value);
      if (std::isnan(value))
        fail("{}: {} has a value out of its range; download or convert it again", file_.name(),
             stored_names(name)[0]);
    }
    return values;
  }
  // GGUF has such a tensor as a list in its metadata.
  std::vector<std::int64_t> integers(const std::string& name) override {
    const std::string key = stored_names(name)[0];
    if (file_.metadata().find(key) == nullptr) file_.metadata().refuse(key, "a list of whole numbers");
    return file_.integers(key);
  }

  std::vector<int> indices(const std::string& name, const std::vector<std::int64_t>& shape,
                           int end) override {
    const std::string stored = stored_names(name)[0];
    const gguf::Tensor& tensor = take_stored(stored, shape);
    if (tensor.type.name != "I32")
      fail("{}: {} is stored as {}, but must be I32; convert the model again", file_.name(), stored,
           tensor.type.name);
    std::vector<std::int32_t> values(elements_in(shape));
    file_.read(tensor, 0, std::as_writable_bytes(std::span(values)));
    return require_indices({values.begin(), values.end()}, file_.name() + ": " + stored, end);
  }

  void ignore(const std::string& prefix) override {
    std::ranges::move(map_.stored_prefixes(prefix_ + prefix), std::back_inserter(ignored_));
  }

  void check_unused() const override {
    for (const auto& entry : file_.tensors()) {
      const std::string& name = entry.first;
      const auto covers = [&](const std::string& prefix) { return name.starts_with(prefix); };
      if (!covers(gguf::block_and_rest(prefix_).first)) continue;
      if (!taken_.contains(name) && !may_stay_unused(name) && std::ranges::none_of(ignored_, covers))
        refuse_unused_tensor(file_, name);
    }
  }

  void replace(std::vector<NamedTensor>&& tensors) override {
    if (tensors.empty()) return;
    fail("the weights of {} cannot be updated, since it is a GGUF file; load the model's safetensors",
         file_.name());
  }

 private:
  std::vector<std::string> stored_names(const std::string& name) const {
    return map_.stored_names(prefix_ + name);
  }

  void set_mtp_aside() {
    const int blocks = file_.metadata().count(fmt::format("{}.block_count", architecture_.name));
    for (int i = config_["num_hidden_layers"]; i < blocks; ++i)
      set_aside_.push_back(fmt::format("blk.{}.", i));
    ignored_ = set_aside_;
    if (!set_aside_.empty())
      notify_(fmt::format("the MTP layer of {} drafts only from safetensors, so the file's is not used",
                          architecture_.name));
  }

  bool may_stay_unused(const std::string& stored) const {
    const std::string_view unread = architecture_.unread;
    return stored == gguf::kRopeDivisors || (!unread.empty() && stored.find(unread) != std::string::npos);
  }

  // Rows are whole blocks, so a part of a merged matrix can be read as a tensor of its own.
  const gguf::Tensor& take_from_merged(const std::string& stored, const std::vector<std::int64_t>& shape) {
    const std::optional<gguf::MergedMatrix> merged = map_.find_merged(stored);
    if (!merged) refuse_missing_tensor(file_, stored);
    gguf::Tensor part = *file_.find(merged->name);
    const std::int64_t all_rows = part.shape[0];
    const std::int64_t cut = merged->is_second ? all_rows - shape[0] : shape[0];
    if (part.shape.size() != 2 || part.shape[1] != shape.back() || shape[0] >= all_rows ||
        cuts_.emplace(merged->name, cut).first->second != cut)
      fail("{}: {} has the shape [{}], which does not fit the metadata; download or convert it again",
           file_.name(), merged->name, fmt::join(part.shape, ", "));
    const std::uint64_t row_bytes = part.bytes / all_rows;
    if (merged->is_second) part.offset += cut * row_bytes;
    part.bytes = shape[0] * row_bytes;
    part.shape[0] = shape[0];
    taken_.insert(merged->name);
    return unmerged_.emplace(stored, std::move(part)).first->second;
  }

  const gguf::Tensor& take_stored(const std::string& stored, const std::vector<std::int64_t>& shape) {
    if (file_.find(stored) == nullptr) return take_from_merged(stored, shape);
    taken_.insert(stored);
    return require_tensor(file_, stored, shape);
  }

  GgufParts take(const std::string& name, const std::vector<std::int64_t>& shape) {
    const std::vector<std::string> names = stored_names(name);
    GgufParts parts;
    if (architecture_.layout_of != nullptr) parts.layout = architecture_.layout_of(config_, names[0]);
    const bool is_halves = names.size() > 1 && parts.layout.part_shapes.empty();
    if (is_halves) parts.layout = gate_and_up_layout(shape, names[0].find("_exps.") != std::string::npos);
    const auto shapes = names.size() > 1 ? parts.layout.part_shapes : std::vector(1, shape);
    std::int64_t elements = 0;
    for (std::size_t i = 0; i < names.size(); ++i) {
      parts.tensors.push_back(&take_stored(names[i], shapes[i]));
      require_weights(file_, names[i], *parts.tensors[i]);
      elements += elements_in(shapes[i]);
    }
    // The parts' shapes come from this file's metadata, which in a drafter's file may not be the model's.
    if (elements != elements_in(shape) || (!is_halves && shapes.back().back() != shape.back()))
      fail("{}: {} do not make up a tensor of the shape [{}]; use a file that was made for this model",
           file_.name(), fmt::join(names, " and "), fmt::join(shape, ", "));
    return parts;
  }

  gguf::File file_;
  std::string prefix_;
  const gguf::Architecture& architecture_;
  gguf::TensorMap map_;
  Json config_;
  Notify notify_;
  std::set<std::string> taken_;
  std::map<std::string, gguf::Tensor> unmerged_;  // the parts of merged matrices
  std::map<std::string, std::int64_t> cuts_;  // for each merged matrix, the row where its second part starts
  std::vector<std::string> ignored_;
  std::vector<std::string> set_aside_;  // blocks that has_any() does not see
};

}  // namespace

std::unique_ptr<Tensors> open_gguf_tensors(const std::filesystem::path& path, const Notify& notify,
                                           const std::string& prefix) {
  return std::make_unique<GgufTensors>(path, notify, prefix);
}

}  // namespace forerun
