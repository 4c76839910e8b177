#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>

#include "base/fail.h"
#include "checkpoint/packed_loader.h"
#include "checkpoint/tensor_names.h"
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
        notify_(role != Role::kDrafter ? each_once(notify) : [](const std::string&) {}) {
    role == Role::kPooling ? use_pooling_names(files_.checkpoint) : use_canonical_names(files_.checkpoint);
    check_modelopt_file(folder);
    if (!is_present(folder / kModelSlimFile)) return;
    // Not Json, whose insertion-ordered map would take minutes for the keys of a large model.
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

  std::vector<std::int64_t> shape_of(const std::string& name) const override {
    return files_.has(name) && !has_codes(name) ? files_.find(name)->shape : std::vector<std::int64_t>();
  }

  bool has_codes(const std::string& name) const override {
    return is_packed(files_, name) || is_nvfp4(files_, name);
  }

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    if (is_nvfp4(files_, name)) return open_nvfp4_matrix(files_, name, shape, notify_);
    if (is_packed(files_, name)) return packed_.open(files_, name, shape, notify_);
    if (shape.stacked == 0 && is_mxfp4(files_, name))
      return open_mxfp4_matrix(files_, name, shape.rows, shape.cols);
    if (shape.stacked == 0 && is_scaled(files_, name))
      return open_scaled_matrix(files_, name, shape.rows, shape.cols, notify_);
    if (shape.stacked > 0 && files_.has(name + "_scale_inv")) return open_stacked_fp8(files_, name, shape);
    const StoredTensor& tensor = files_.take(name, shape.dims());
    if (tensor.dtype != "BF16")
      notify_(fmt::format("the weights are stored as {}, and rounded to bf16",
                          tensor.dtype == "F16" ? "fp16" : "fp32"));
    return {shape.all_rows(), shape.cols, bf16_rows(files_.checkpoint, tensor, shape.cols)};
  }

  RawReader raw(const std::string& name, const std::vector<std::int64_t>& shape) override {
    const StoredTensor& tensor = files_.take(name, shape, {"U8"});
    return [this, &tensor](std::size_t offset, std::span<std::uint8_t> out) {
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
    const std::int64_t size = found == nullptr ? 0 : found->bytes / sizeof(std::int64_t);
    return files_.checkpoint.all<std::int64_t>(files_.take(name, {size}, {"I64"}));
  }

  std::vector<int> indices(const std::string& name, const std::vector<std::int64_t>& shape,
                           int end) override {
    const StoredTensor& tensor = files_.take(name, shape, {"I32", "I64"});
    if (tensor.dtype == "I64") return require_indices(files_.checkpoint.all<std::int64_t>(tensor), name, end);
    const std::vector<std::int32_t> narrow = files_.checkpoint.all<std::int32_t>(tensor);
    return require_indices({narrow.begin(), narrow.end()}, name, end);
  }

  void check_unused() const override {
    std::vector<std::string> unused;
    for (const std::string& name : files_.checkpoint.names()) {
      if (files_.taken.contains(name) || name.ends_with("rotary_emb.inv_freq") || name == "t2d") continue;
      if (name.ends_with(".k_scale") || name.ends_with(".v_scale")) continue;  // for an FP8 KV cache
      if (is_dummy_bias(name) || is_router_bias_for_images(name)) continue;
      const auto covers = [&](const std::string& prefix) { return name.starts_with(prefix); };
      if (!covers(files_.prefix) || std::ranges::any_of(ignored_, covers)) continue;
      if (role_ == Role::kDrafter || name.starts_with("model.layers.") ||
          name.starts_with("encoder.layer.")) {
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
    for (NamedTensor& tensor : tensors) tensor.name = stored_name(canonical_name(tensor.name));
    update_tensors(files_, std::move(tensors));
  }

 private:
  // A state dict names both the embedding and a tied LM head, but the files store only one of them.
  std::string stored_name(const std::string& name) const {
    const std::array<std::string, 2> tied{"lm_head.weight", "model.embed_tokens.weight"};
    if (role_ != Role::kTarget || has(name) || std::ranges::count(tied, name) == 0) return name;
    return tied[name == tied[0] ? 1 : 0];
  }

  // AutoGPTQ writes a bias of zeros for layers that have none.
  bool is_dummy_bias(const std::string& name) const {
    return name.ends_with(".bias") && files_.taken.contains(module_of(name) + "qweight") &&
           files_.is_zero(*files_.checkpoint.find(name));
  }

  // DeepSeek-V4 with vision has a second router bias for image tokens. Its hash layers store both biases,
  // although they route text by token id.
  bool is_router_bias_for_images(const std::string& name) const {
    return name.ends_with(".gate.bias_vl") ||
           (name.ends_with(".gate.bias") && files_.checkpoint.find(name + "_vl") != nullptr);
  }

  StoredFiles files_;
  Role role_;
  Notify notify_;
  std::vector<std::string> ignored_;
  PackedLoader packed_;
};

}  // namespace

std::vector<int> require_indices(const std::vector<std::int64_t>& values, const std::string& name, int end) {
  for (const std::int64_t value : values) {
    if (value < 0 || value >= end)
      fail("{} has the value {}, but must have numbers from 0 to {}; fetch the weights again", name, value,
           end - 1);
  }
  return {values.begin(), values.end()};
}

std::unique_ptr<Tensors> open_stored_tensors(const std::filesystem::path& folder, Role role,
                                             const Notify& notify, const std::string& prefix) {
  if (gguf::is_file(folder)) return open_gguf_tensors(folder, notify, prefix);
  return std::make_unique<StoredTensors>(folder, role, notify, prefix);
}

}  // namespace forerun
