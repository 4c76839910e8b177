#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <span>

#include "base/fail.h"
#include "io/files.h"
#include "io/gguf/file.h"
#include "io/safetensors.h"
#include "model/gguf_tensors.h"
#include "model/packed_matrix.h"
#include "model/scaled_matrix.h"

namespace forerun {
namespace {

class StoredTensors final : public Tensors {
 public:
  StoredTensors(const std::filesystem::path& folder, Role role, const Notify& notify, std::string prefix)
      : folder_(folder.string()),
        checkpoint_(folder, /*or_torch_archive=*/role == Role::kDrafter),
        role_(role),
        notify_(role == Role::kTarget ? each_once(notify) : [](const std::string&) {}),
        prefix_(std::move(prefix)) {
    checkpoint_.rename(text_model_name);
    if (!is_present(folder / kModelSlimFile)) return;
    // A map that keeps its order would take minutes for the keys of a large model.
    const nlohmann::json types = nlohmann::json::parse(read_file(folder / kModelSlimFile), nullptr, false);
    if (!types.is_object()) fail("{}: {} is not a JSON object; fetch it again", folder_, kModelSlimFile);
    for (const auto& [name, type] : types.items()) {
      if (name.ends_with(".weight") && type != "FLOAT" && type != "W8A8" && type != "W8A8_DYNAMIC")
        fail("{}: {} is quantised as {}, which is not supported; use a copy in W8A8_DYNAMIC", folder_, name,
             type.dump());
    }
  }

  bool has(const std::string& name) const override { return find(name) != nullptr || is_packed(name); }
  bool has_any(const std::string& prefix) const override {
    return std::ranges::any_of(checkpoint_.names(),
                               [&](const std::string& name) { return name.starts_with(prefix_ + prefix); });
  }

  RowReader matrix(const std::string& name, int rows, int cols) override {
    return is_packed(name) || is_scaled(name) ? in_bf16(exact_matrix(name, rows, cols).read, cols)
                                              : rows_of(take(name, {rows, cols}), cols);
  }
  ExactMatrix exact_matrix(const std::string& name, int rows, int cols) override {
    if (is_packed(name)) return {packed_matrix(name, rows, cols).values(), true};
    if (is_scaled(name)) return {scaled_matrix(name, rows, cols).values(), true};
    return {float_rows(checkpoint_, take(name, {rows, cols}), cols), false};
  }

  std::optional<CodedMatrix> coded_matrix(const std::string& name, int rows, int cols) override {
    if (!is_packed(name)) return std::nullopt;
    const PackedMatrix matrix = packed_matrix(name, rows, cols);
    std::optional<CodedMatrix> coded = matrix.coded();
    if (!coded) {
      notify_(fmt::format("packed weights whose inputs or groups are no multiple of {} are widened to bf16",
                          kLeastSpan));
    } else if (matrix.order != nullptr) {
      notify_(
          "weights in activation order are rounded again to 8 bits; a copy without desc_act or actorder "
          "keeps its own codes");
    }
    return coded;
  }

  Precision format_of(const std::string& name, int) const override {
    return !is_scaled(name)            ? Precision::kBf16
           : find(name)->dtype == "I8" ? Precision::kW8A8
                                       : Precision::kFp8;
  }
  ByteReader byte_rows(const std::string& name, int rows, int cols) override {
    return scaled_matrix(name, rows, cols).as_stored();
  }

  RowReader stack(const std::string& name, int count, int rows, int cols) override {
    return rows_of(take(name, {count, rows, cols}), cols);
  }
  RawReader raw(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return [this, &tensor = take(name, shape, {"U8"})](std::size_t offset, std::span<std::uint8_t> out) {
      checkpoint_.read(tensor, offset, std::as_writable_bytes(out));
    };
  }
  void set_aside(const std::string& prefix) override { aside_.push_back(prefix_ + prefix); }

  std::vector<float> vector(const std::string& name, int size) override {
    const StoredTensor* found = find(name);
    std::vector<std::int64_t> shape(found == nullptr ? 1 : std::max<std::size_t>(found->shape.size(), 1),
                                    1);  // [1, 1, size] is one too
    shape.back() = size;
    return array(name, shape);
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return checkpoint_.floats(take(name, shape), 0,
                              std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
  }

  std::vector<std::int64_t> integers(const std::string& name) override {
    const StoredTensor* found = find(name);
    std::vector<std::int64_t> values(found == nullptr ? 0 : found->bytes / sizeof(std::int64_t));
    checkpoint_.read(take(name, {std::ssize(values)}, {"I64"}), 0, std::as_writable_bytes(std::span(values)));
    return values;
  }

  void account_for_the_rest() const override {
    std::vector<std::string> unused;
    for (const std::string& name : checkpoint_.names()) {
      if (taken_.contains(name) || name.ends_with("rotary_emb.inv_freq") || name == "t2d") continue;
      if (name.ends_with(".k_scale") || name.ends_with(".v_scale")) continue;  // of an 8-bit KV cache
      if (is_idle_bias(name)) continue;
      const auto covers = [&](const std::string& prefix) { return name.starts_with(prefix); };
      if (!covers(prefix_) || std::ranges::any_of(aside_, covers)) continue;
      if (role_ == Role::kDrafter || name.starts_with("model.layers.")) {
        fail("{}: the weights have {}, for which config.json has no place; they belong to different models",
             folder_, name);
      }
      unused.push_back(name);
    }
    if (!unused.empty())
      notify_(fmt::format("{} stored tensors are not used, such as {}", unused.size(), unused[0]));
  }

  void replace(std::vector<NamedTensor>&& tensors) override {
    for (NamedTensor& tensor : tensors) {
      tensor.name = stored_name(text_model_name(tensor.name));
      check_replacement(tensor);
    }
    for (NamedTensor& tensor : tensors) checkpoint_.hold(std::move(tensor));
  }

 private:
  // A model's state has both of two tied tables, and its files only one.
  std::string stored_name(const std::string& name) const {
    const std::array<std::string, 2> tied{"lm_head.weight", "model.embed_tokens.weight"};
    if (role_ != Role::kTarget || has(name) || std::ranges::count(tied, name) == 0) return name;
    return tied[name == tied[0] ? 1 : 0];
  }

  void check_replacement(const NamedTensor& tensor) const {
    const StoredTensor* old = checkpoint_.find(tensor.name);
    if (old == nullptr)
      fail("the weights in {} have no tensor {}; use the names of their files", folder_, tensor.name);
    if (tensor.shape != old->shape)
      fail("{} has the shape [{}], but must have [{}]", tensor.name, fmt::join(tensor.shape, ", "),
           fmt::join(old->shape, ", "));
    const auto float_bytes = [](const std::string& dtype) {
      return dtype == "F32" ? 4 : dtype == "F16" || dtype == "BF16" ? 2 : 0;
    };
    const int size = float_bytes(tensor.dtype);
    const int old_size = float_bytes(old->dtype);
    if (old_size > 0 ? size == 0 : tensor.dtype != old->dtype)
      fail("{} has the type {}, but must have {}", tensor.name, tensor.dtype,
           old_size > 0 ? "BF16, F16 or F32" : old->dtype);
    if (const std::size_t bytes = old_size > 0 ? old->bytes / old_size * size : old->bytes;
        tensor.data.size() != bytes)
      fail("{} has {} bytes, but its shape and type call for {}", tensor.name, tensor.data.size(), bytes);
    const bool is_offset = tensor.name.ends_with("_offset") || tensor.name.ends_with("_zero_point");
    const auto is_part = [&](const char* part) { return tensor.name.ends_with(part); };
    if (old->dtype == "I32" &&
        std::ranges::any_of(std::array{".qweight", ".qzeros", "_packed", "_zero_point"}, is_part))
      return;
    if (is_offset || (!old->dtype.starts_with('F') && old->dtype != "BF16" && old->dtype != "I8"))
      check_unchanged(tensor, *old);
  }

  // Offsets and tables of ids could stop the load that follows.
  void check_unchanged(const NamedTensor& tensor, const StoredTensor& old) const {
    std::vector<std::byte> bytes(old.bytes);
    checkpoint_.read(old, 0, bytes);
    if (bytes != tensor.data)
      fail("{} is no weight, and cannot change; start a new engine for that", tensor.name);
  }

  const StoredTensor* find(const std::string& name) const { return checkpoint_.find(prefix_ + name); }
  static std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }
  bool is_scaled(const std::string& name) const {
    return find(name) != nullptr &&
           (has(name + "_scale") || has(name + "_scale_inv") || has(module_of(name) + "deq_scale"));
  }

  bool is_packed(const std::string& name) const {
    return name.ends_with(".weight") && find(name) == nullptr &&
           (find(module_of(name) + "qweight") != nullptr || find(name + "_packed") != nullptr);
  }

  // AutoGPTQ wrote zeros for layers that have no bias.
  bool is_idle_bias(const std::string& name) const {
    return name.ends_with(".bias") && taken_.contains(module_of(name) + "qweight") &&
           is_zero(*checkpoint_.find(name));
  }
  bool is_zero(const StoredTensor& tensor) const {
    return std::ranges::all_of(checkpoint_.all<char>(tensor), std::logical_not());
  }

  RowReader rows_of(const StoredTensor& tensor, int cols) {
    if (tensor.dtype != "BF16")
      notify_(fmt::format("the weights are stored as {}, and rounded to bf16",
                          tensor.dtype == "F16" ? "fp16" : "fp32"));
    return [this, &tensor, cols](int first, int count, Bf16* out) {
      const std::size_t start = std::size_t{1} * first * cols;
      const std::span target(out, std::size_t{1} * count * cols);
      if (tensor.dtype == "BF16")
        return checkpoint_.read(tensor, start * sizeof(Bf16), std::as_writable_bytes(target));
      std::ranges::transform(checkpoint_.floats(tensor, start, target.size()), out, to_bf16);
    };
  }

  ScaledMatrix scaled_matrix(const std::string& name, int rows, int cols) {
    const StoredTensor& tensor = take(name, {rows, cols}, {"F8_E4M3", "I8"});
    const auto read = [this, &tensor, cols](int first, int count, std::uint8_t* out) {
      checkpoint_.read(tensor, std::size_t{1} * first * cols,
                       std::as_writable_bytes(std::span(out, std::size_t{1} * count * cols)));
    };
    ScaledMatrix matrix{rows, cols, tensor.dtype != "I8", read, 1, cols};
    const std::string module = module_of(name);
    if (has(name + "_scale") || has(name + "_scale_inv")) {
      read_scales(name + (has(name + "_scale") ? "_scale" : "_scale_inv"), matrix);
    } else {  // ModelSlim's static layers have only the product of the two scales
      read_scales(module + "deq_scale", matrix);
      const float input_scale = vector(module + "input_scale", 1)[0];
      for (float& scale : matrix.scales) scale /= input_scale;
    }
    for (const char* suffix : {"_offset", "_zero_point"}) require_zeros(name + suffix);
    for (const char* unused :
         {"input_scale", "input_zero_point", "input_offset", "deq_scale", "quant_bias"}) {
      if (!has(module + unused)) continue;
      taken_.insert(prefix_ + module + unused);
      notify_("the checkpoint's fixed scales for activations are not used");
    }
    return matrix;
  }

  // There is one, one for each row, or in FP8 one for each square block.
  void read_scales(const std::string& name, ScaledMatrix& matrix) {
    using Shape = std::vector<std::int64_t>;
    Shape shape = find(name)->shape;
    if (std::ranges::count(shape, 1) == std::ssize(shape)) {
      matrix.block_rows = matrix.rows;
    } else if (matrix.is_fp8 &&
               shape == Shape{ceil_div(matrix.rows, kFp8Inputs), ceil_div(matrix.cols, kFp8Inputs)}) {
      matrix.block_rows = matrix.block_cols = kFp8Inputs;
    } else if (shape != Shape{matrix.rows}) {
      shape = {matrix.rows, 1};
    }
    matrix.scales = array(name, shape);
  }

  void require_zeros(const std::string& name) {
    const StoredTensor* tensor = find(name);
    if (tensor == nullptr) return;
    if (!is_zero(*tensor))
      fail("{}: {}{} is not zero, and only symmetric weights are supported; use a copy that has such",
           folder_, prefix_, name);
    taken_.insert(prefix_ + name);
  }

  PackedMatrix packed_matrix(const std::string& name, int rows, int cols) {
    if (quantization_.packing == Packing::kNone) quantization_ = quantization_in(folder_);
    if (quantization_.packing == Packing::kNone)
      fail("{}: {} is packed, but config.json has no quantization_config that says how; fetch it again",
           folder_, name);
    const bool is_compressed = quantization_.packing == Packing::kCompressed;
    const auto part = [&](const char* usual, const char* compressed) {
      return is_compressed ? name + compressed : module_of(name) + usual;
    };
    const std::string words = part("qweight", "_packed");
    const std::string scales = part("scales", "_scale");
    const std::string zeros = part("qzeros", "_zero_point");
    PackedMatrix matrix{layout_of(find(words), find(scales), rows, cols), &checkpoint_};
    matrix.words = &take(words, matrix.words_shape(), {"I32"});
    matrix.scales = &take(scales, matrix.scales_shape());
    if (!is_compressed || has(zeros)) matrix.zeros = &take(zeros, matrix.zeros_shape(), {"I32"});
    if (has(name + "_shape")) take(name + "_shape", {2}, {"I32", "I64"});
    matrix.order = activation_order(part("g_idx", "_g_idx"), matrix);
    matrix.held = packed_.add([matrix] { return matrix.load(); });
    return matrix;
  }

  // Layers may differ in their bits and groups, so the shapes decide.
  PackedLayout layout_of(const StoredTensor* words, const StoredTensor* scales, int rows, int cols) const {
    PackedLayout layout{quantization_.packing, rows, cols, 8, cols};
    if (layout.packing == Packing::kAwq || words == nullptr || words->shape != layout.words_shape())
      layout.bits = 4;
    std::vector<int> sizes = quantization_.group_sizes;
    sizes.push_back(cols);
    for (const int size : sizes) {
      layout.group_size = std::min(size, cols);
      if (scales != nullptr && scales->shape == layout.scales_shape()) return layout;
    }
    layout.group_size = std::min(sizes[0], cols);
    return layout;
  }

  // Null if the groups are runs of inputs.
  const StoredTensor* activation_order(const std::string& name, const PackedLayout& layout) {
    if (!has(name)) return nullptr;
    const StoredTensor& tensor = take(name, {layout.cols}, {"I32"});
    const auto groups = checkpoint_.all<std::int32_t>(tensor);
    if (std::ranges::count(groups, -1) == layout.cols) return nullptr;  // compressed-tensors' for none
    bool are_runs = true;
    for (int col = 0; col < layout.cols; ++col) {
      if (groups[col] < 0 || groups[col] >= layout.groups())
        fail("{}: {}{} names group {}, but there are {}; fetch the weights again", folder_, prefix_, name,
             groups[col], layout.groups());
      are_runs &= groups[col] == col / layout.group_size;
    }
    return are_runs ? nullptr : &tensor;
  }

  const StoredTensor& take(const std::string& name, const std::vector<std::int64_t>& shape,
                           const std::set<std::string>& types = {"BF16", "F16", "F32"}) {
    const StoredTensor* tensor = find(name);
    if (tensor == nullptr)
      fail("{}: the weights lack {}, which config.json calls for; fetch both again", folder_, prefix_ + name);
    if (!types.contains(tensor->dtype)) {
      fail("{}: {} is stored as {}; use weights that have it as {}", folder_, prefix_ + name, tensor->dtype,
           fmt::join(types, " or "));
    }
    if (tensor->shape != shape) {
      fail("{}: {} has the shape [{}], but config.json implies [{}]; they belong to different models",
           folder_, prefix_ + name, fmt::join(tensor->shape, ", "), fmt::join(shape, ", "));
    }
    taken_.insert(prefix_ + name);
    return *tensor;
  }

  std::string folder_;
  Checkpoint checkpoint_;
  Role role_;
  Notify notify_;
  std::set<std::string> taken_;
  std::string prefix_;
  std::vector<std::string> aside_;
  Quantization quantization_;  // read for the first packed matrix
  OnDemand<PackedMatrix::Held> packed_;
};

}  // namespace

std::string text_model_name(const std::string& name) {
  constexpr std::string_view kPart = "language_model.";
  const std::size_t start = name.starts_with("model.") ? 6 : 0;
  return name.compare(start, kPart.size(), kPart) == 0 ? std::string(name).erase(start, kPart.size()) : name;
}

std::unique_ptr<Tensors> open_stored_tensors(const std::filesystem::path& folder, Role role,
                                             const Notify& notify, const std::string& prefix) {
  if (gguf::is_file(folder)) return open_gguf_tensors(folder, notify, prefix);
  return std::make_unique<StoredTensors>(folder, role, notify, prefix);
}

}  // namespace forerun
