#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>

#include "base/fail.h"
#include "checkpoint/gguf_tensors.h"
#include "checkpoint/packed_matrices.h"
#include "checkpoint/replacement.h"
#include "checkpoint/scaled_matrix.h"
#include "io/files.h"
#include "io/gguf/file.h"
#include "io/safetensors.h"

namespace forerun {
namespace {

class StoredTensors final : public Tensors {
 public:
  StoredTensors(const std::filesystem::path& folder, Role role, const Notify& notify, std::string prefix)
      : files_{folder.string(), Checkpoint(folder, /*or_torch_archive=*/role == Role::kDrafter),
               std::move(prefix)},
        role_(role),
        notify_(role == Role::kTarget ? each_once(notify) : [](const std::string&) {}) {
    files_.checkpoint.rename(text_model_name);
    if (!is_present(folder / kModelSlimFile)) return;
    // A map that keeps its order would take minutes for the keys of a large model.
    const nlohmann::json types = nlohmann::json::parse(read_file(folder / kModelSlimFile), nullptr, false);
    if (!types.is_object())
      fail("{}: {} is not a JSON object; fetch it again", files_.folder, kModelSlimFile);
    for (const auto& [name, type] : types.items()) {
      if (name.ends_with(".weight") && type != "FLOAT" && type != "W8A8" && type != "W8A8_DYNAMIC")
        fail("{}: {} is quantised as {}, which is not supported; use a copy in W8A8_DYNAMIC", files_.folder,
             name, type.dump());
    }
  }

  bool has(const std::string& name) const override { return files_.has(name) || is_packed(files_, name); }
  bool has_any(const std::string& prefix) const override {
    return std::ranges::any_of(files_.checkpoint.names(), [&](const std::string& name) {
      return name.starts_with(files_.prefix + prefix);
    });
  }

  std::optional<Extent> extent_of(const std::string& name) const override {
    const StoredTensor* tensor = files_.find(name);
    if (tensor == nullptr || tensor->shape.size() != 2 || is_packed(files_, name)) return std::nullopt;
    return Extent{tensor->shape[0], tensor->shape[1]};
  }

  bool has_codes(const std::string& name) const override { return is_packed(files_, name); }

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    MatrixSource source{shape.all_rows(), shape.cols};
    if (is_packed(files_, name)) {
      const PackedMatrix packed = packed_.open(files_, name, source.rows, source.cols, shape.stacked);
      source.values = in_bf16(packed.values(), source.cols);
      source.codes = codes_of(packed);
    } else if (shape.stacked == 0 && is_scaled(files_, name)) {
      const ScaledMatrix scaled = open_scaled_matrix(files_, name, source.rows, source.cols, notify_);
      source.values = in_bf16(scaled.values(), source.cols);
      source.byte_format = scaled.is_fp8 ? Precision::kFp8 : Precision::kW8A8;
      source.bytes = scaled.as_stored();
    } else {
      source.values = rows_of(files_.take(name, shape.dims()), source.cols);
    }
    return source;
  }

  RawReader raw(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return
        [this, &tensor = files_.take(name, shape, {"U8"})](std::size_t offset, std::span<std::uint8_t> out) {
          files_.checkpoint.read(tensor, offset, std::as_writable_bytes(out));
        };
  }
  void ignore(const std::string& prefix) override { ignored_.push_back(files_.prefix + prefix); }

  std::vector<float> vector(const std::string& name, int size) override { return files_.vector(name, size); }
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return files_.array(name, shape);
  }

  std::vector<std::int64_t> integers(const std::string& name) override {
    const StoredTensor* found = files_.find(name);
    std::vector<std::int64_t> values(found == nullptr ? 0 : found->bytes / sizeof(std::int64_t));
    files_.checkpoint.read(files_.take(name, {std::ssize(values)}, {"I64"}), 0,
                           std::as_writable_bytes(std::span(values)));
    return values;
  }

  void check_unused() const override {
    std::vector<std::string> unused;
    for (const std::string& name : files_.checkpoint.names()) {
      if (files_.taken.contains(name) || name.ends_with("rotary_emb.inv_freq") || name == "t2d") continue;
      if (name.ends_with(".k_scale") || name.ends_with(".v_scale")) continue;  // of an 8-bit KV cache
      if (is_idle_bias(name)) continue;
      const auto covers = [&](const std::string& prefix) { return name.starts_with(prefix); };
      if (!covers(files_.prefix) || std::ranges::any_of(ignored_, covers)) continue;
      if (role_ == Role::kDrafter || name.starts_with("model.layers.")) {
        fail("{}: the weights have {}, for which config.json has no place; they belong to different models",
             files_.folder, name);
      }
      unused.push_back(name);
    }
    if (!unused.empty())
      notify_(fmt::format("of the stored tensors, the model leaves {} unused, such as {}", unused.size(),
                          unused[0]));
  }

  void replace(std::vector<NamedTensor>&& tensors) override {
    for (NamedTensor& tensor : tensors) tensor.name = stored_name(text_model_name(tensor.name));
    replace_in(files_, std::move(tensors));
  }

 private:
  std::optional<CodedMatrix> codes_of(const PackedMatrix& matrix) const {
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

  // A model's state has both of two tied tables, and its files only one.
  std::string stored_name(const std::string& name) const {
    const std::array<std::string, 2> tied{"lm_head.weight", "model.embed_tokens.weight"};
    if (role_ != Role::kTarget || has(name) || std::ranges::count(tied, name) == 0) return name;
    return tied[name == tied[0] ? 1 : 0];
  }

  // AutoGPTQ wrote zeros for layers that have no bias.
  bool is_idle_bias(const std::string& name) const {
    return name.ends_with(".bias") && files_.taken.contains(module_of(name) + "qweight") &&
           files_.is_zero(*files_.checkpoint.find(name));
  }

  RowReader rows_of(const StoredTensor& tensor, int cols) {
    if (tensor.dtype != "BF16")
      notify_(fmt::format("the weights are stored as {}, and rounded to bf16",
                          tensor.dtype == "F16" ? "fp16" : "fp32"));
    return [this, &tensor, cols](int first, int count, Bf16* out) {
      const std::size_t start = std::size_t{1} * first * cols;
      const std::span target(out, std::size_t{1} * count * cols);
      if (tensor.dtype == "BF16")
        return files_.checkpoint.read(tensor, start * sizeof(Bf16), std::as_writable_bytes(target));
      std::ranges::transform(files_.checkpoint.floats(tensor, start, target.size()), out, to_bf16);
    };
  }

  StoredFiles files_;
  Role role_;
  Notify notify_;
  std::vector<std::string> ignored_;
  PackedMatrices packed_;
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
