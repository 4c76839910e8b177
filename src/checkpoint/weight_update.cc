#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "checkpoint/finite.h"
#include "checkpoint/stored_files.h"

namespace forerun {
namespace {

void check_replacement(const StoredFiles& files, const NamedTensor& tensor) {
  const StoredTensor* old = files.checkpoint.find(tensor.name);
  if (old == nullptr)
    fail("the weights in {} have no tensor {}; use the names of their files", files.folder, tensor.name);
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
  if (!are_finite(tensor.dtype, tensor.data))
    fail("{} holds values that are not finite; check the training run that made it", tensor.name);
  const auto ends_with = [&](const char* part) { return tensor.name.ends_with(part); };
  const bool is_offset = ends_with("_offset") || ends_with("_zero_point");
  if (old->dtype == "I32" &&
      std::ranges::any_of(std::array{".qweight", ".qzeros", "_packed", "_zero_point"}, ends_with))
    return;
  if (old->dtype == "U8" && (ends_with(".weight") || ends_with(".weight_packed"))) return;  // NVFP4's codes
  if (!is_offset && (old->dtype.starts_with('F') || old->dtype == "BF16" || old->dtype == "I8")) return;
  // Offsets and index tables may not change: a bad one would fail the reload, after the old weights are gone.
  std::vector<std::byte> stored(old->bytes);
  files.checkpoint.read(*old, 0, stored);
  if (stored != tensor.data)
    fail("{} is no weight, and cannot change; start a new engine for that", tensor.name);
}

// `transformers` renames some MoE modules when it loads them, so a state dict's names differ from the files'.
void rename_as_stored(const StoredFiles& files, std::string& name) {
  for (const auto& [loaded, stored] :
       {std::pair<std::string_view, const char*>{"experts.gate_up_proj", "input_linear.weight"},
        {"experts.down_proj", "output_linear.weight"},
        {"router.weight", "router.layer.weight"},
        {".mlp.", ".block_sparse_moe."}}) {
    const std::size_t at = name.find(loaded);
    if (at == std::string::npos) continue;
    const std::string other = std::string(name).replace(at, loaded.size(), stored);
    if (files.checkpoint.find(other) != nullptr ||
        files.checkpoint.find(module_of(other) + "0.w2.weight") != nullptr)
      name = other;
  }
}

// Splits stacked experts into a tensor each, if the checkpoint stores them so. Otherwise returns nothing.
std::vector<NamedTensor> split_experts(const StoredFiles& files, const NamedTensor& stack) {
  const std::string module = module_of(stack.name);
  const bool is_down = stack.name == module + "down_proj";
  const bool is_numbered = files.checkpoint.find(module + "0.w2.weight") != nullptr;
  const auto [gate, up, down] =
      is_numbered ? std::array{"w1", "w3", "w2"} : std::array{"gate_proj", "up_proj", "down_proj"};
  const std::vector<const char*> parts = is_down ? std::vector{down} : std::vector{gate, up};
  const auto has_expert = [&](std::int64_t expert) {
    return files.checkpoint.find(fmt::format("{}{}.{}.weight", module, expert, parts[0])) != nullptr;
  };
  if ((!is_down && stack.name != module + "gate_up_proj") || stack.shape.size() != 3 || !has_expert(0))
    return {};
  if (!has_expert(stack.shape[0] - 1) || has_expert(stack.shape[0]))
    fail("{} has {} experts, and the model another number", stack.name, stack.shape[0]);
  const std::int64_t count = stack.shape[0] * std::ssize(parts);
  std::vector<NamedTensor> experts;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto edge = [&](std::int64_t index) {
      return stack.data.begin() + std::ssize(stack.data) * index / count;
    };
    experts.push_back({fmt::format("{}{}.{}.weight", module, i / parts.size(), parts[i % parts.size()]),
                       stack.dtype,
                       {stack.shape[1] / std::ssize(parts), stack.shape[2]},
                       {edge(i), edge(i + 1)}});
  }
  return experts;
}

}  // namespace

void update_tensors(StoredFiles& files, std::vector<NamedTensor> tensors) {
  std::vector<NamedTensor> as_stored;
  for (NamedTensor& given : tensors) {
    NamedTensor tensor = std::move(given);
    rename_as_stored(files, tensor.name);
    std::vector<NamedTensor> parts = split_experts(files, tensor);
    if (parts.empty()) parts.push_back(std::move(tensor));
    std::ranges::move(parts, std::back_inserter(as_stored));
  }
  std::set<std::string> kept = files.taken;
  for (const NamedTensor& tensor : as_stored) {
    check_replacement(files, tensor);
    kept.erase(tensor.name);
  }
  for (const std::string& name : kept) files.checkpoint.check_still_there(name);
  for (NamedTensor& tensor : as_stored) files.checkpoint.hold(std::move(tensor));
}

}  // namespace forerun
