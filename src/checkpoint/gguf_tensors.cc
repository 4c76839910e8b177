#include "checkpoint/gguf_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "base/fail.h"
#include "checkpoint/gguf_blocks.h"
#include "checkpoint/row_runs.h"
#include "io/gguf/architectures.h"

namespace forerun {
namespace {

const gguf::Modules kGgufModules{{"model.embed_tokens", "token_embd"},
                                 {"model.norm", "output_norm"},
                                 {"lm_head", "output"},
                                 {"input_layernorm", "attn_norm"},
                                 {"self_attn.q_proj", "attn_q"},
                                 {"self_attn.k_proj", "attn_k"},
                                 {"self_attn.v_proj", "attn_v"},
                                 {"self_attn.o_proj", "attn_output"},
                                 {"self_attn.q_norm", "attn_q_norm"},
                                 {"self_attn.k_norm", "attn_k_norm"},
                                 {"post_attention_layernorm", "ffn_norm"},
                                 {"mlp.gate_proj", "ffn_gate"},
                                 {"mlp.up_proj", "ffn_up"},
                                 {"mlp.down_proj", "ffn_down"},
                                 {"mlp.gate", "ffn_gate_inp"},
                                 {"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                                 {"mlp.experts.down_proj", "ffn_down_exps.weight"}};

// The start of a layer's names in GGUF, or nothing, and what follows that.
std::pair<std::string, std::string> block_and_rest(const std::string& name) {
  constexpr std::string_view kLayers = "model.layers.";
  if (!name.starts_with(kLayers)) return {"", name};
  const std::size_t end = name.find('.', kLayers.size()) + 1;
  return {"blk." + name.substr(kLayers.size(), end - kLayers.size()), name.substr(end)};
}

// Files may leave out the outer extents that are 1.
std::vector<std::int64_t> squeezed(std::vector<std::int64_t> shape) {
  shape.erase(std::remove(shape.begin(), shape.end() - 1, 1), shape.end() - 1);
  return shape;
}

constexpr std::array<std::string_view, 3> kGgufFloats{"F32", "F16", "BF16"};

const BlockCoding* coding_of(const gguf::Tensor& tensor) {
  const auto found = std::ranges::find(block_codings(), tensor.type.name, &BlockCoding::type);
  return found == block_codings().end() ? nullptr : &*found;
}

// Where the rows of a matrix or a stack lie in the file.
struct StoredRows {
  std::vector<const gguf::Tensor*> tensors;  // they take turns
  int turn = INT_MAX;                        // in rows
  gguf::Layout layout;

  int stored_row(int row) const {
    return layout.stored_row ? layout.stored_row(row)
                             : row / turn / static_cast<int>(tensors.size()) * turn + row % turn;
  }

  // Calls visit(which tensor, its first row, the count, the rows before them) for each run of neighbours.
  template <class Visit>
  void for_runs(int first, int count, Visit visit) const {
    for (int part = first, size = 0; part < first + count; part += size) {
      size = std::min(first + count - part, turn - part % turn);
      for_each_run(
          part, part + size, [this](int row) { return stored_row(row); },
          [&](int row, int start, int run) {
            visit(part / turn % tensors.size(), start, run, std::int64_t{row} - first);
          });
    }
  }

  template <class T>
  void order_inputs(T* rows, int count, std::size_t cols) const {
    if (layout.stored_inputs.empty()) return;
    const std::size_t run = cols / layout.stored_inputs.size();
    for (int row = 0; row < count; ++row) {
      const std::vector<T> stored(rows, rows + cols);
      for (const int place : layout.stored_inputs) rows = std::copy_n(&stored[place * run], run, rows);
    }
  }
};

class GgufTensors final : public Tensors {
 public:
  GgufTensors(const std::filesystem::path& path, const Notify& notify, std::string prefix)
      : file_(path),
        prefix_(std::move(prefix)),
        architecture_(gguf::architecture_of(file_)),
        modules_(architecture_.modules),
        config_(architecture_.layout_of != nullptr ? gguf::config_of(file_) : Json()),
        notify_(notify ? each_once(notify) : [](const std::string&) {}) {
    modules_.insert(kGgufModules.begin(), kGgufModules.end());
    std::vector<std::string_view> supported(kGgufFloats.begin(), kGgufFloats.end());
    for (const BlockCoding& coding : block_codings()) supported.push_back(coding.type);
    for (const auto& [name, tensor] : file_.tensors()) {
      if (!architecture_.unread.empty() && name.starts_with(architecture_.unread)) {
        ignored_.push_back(name);
      } else if (std::ranges::count(supported, tensor.type.name) == 0) {
        fail("{}: {} is stored as {}, which is not supported; use a file with only these types: {}",
             file_.name(), name, tensor.type.name, fmt::join(supported, ", "));
      }
    }
  }

  bool has(const std::string& name) const override { return file_.find(stored_names(name)[0]) != nullptr; }
  bool has_any(const std::string& prefix) const override {
    const auto [block, rest] = block_and_rest(prefix_ + prefix);
    const auto next = file_.tensors().lower_bound(block + rest);
    return next != file_.tensors().end() && next->first.starts_with(block + rest);
  }

  std::optional<Extent> extent_of(const std::string& name) const override {
    const gguf::Tensor* tensor = file_.find(stored_names(name)[0]);
    if (tensor == nullptr || tensor->shape.size() != 2) return std::nullopt;
    return Extent{tensor->shape[0], tensor->shape[1]};
  }

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    const StoredRows map = take(name, shape.dims());
    return {.rows = shape.all_rows(),
            .cols = shape.cols,
            .values = values_of(map, shape.cols, name),
            .codes = codes_of(map, shape.cols)};
  }

  std::vector<float> vector(const std::string& name, int size) override { return array(name, {size}); }
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    const StoredRows map = take(name, shape);
    std::vector<float> values(std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
    std::vector<std::vector<float>> stored(map.tensors.size());
    for (std::size_t i = 0; i < stored.size(); ++i)
      stored[i] = read_floats(*map.tensors[i], 0, values.size() / stored.size());
    const std::size_t cols = stored.size() > 1 ? 1 : values.size() / shape[0];
    map.for_runs(0, static_cast<int>(values.size() / cols),
                 [&](std::size_t which, int from, int own, std::int64_t done) {
                   std::copy_n(&stored[which][from * cols], own * cols, &values[done * cols]);
                 });
    if (map.layout.original == nullptr) return values;
    for (float& value : values) {
      value = map.layout.original(value);
      if (std::isnan(value))
        fail("{}: {} has a value out of its range; download or convert it again", file_.name(),
             gguf_name(name));
    }
    return values;
  }
  // Only drafters that are refused in GGUF have such tensors.
  std::vector<std::int64_t> integers(const std::string& name) override { lack(name); }

  void ignore(const std::string& prefix) override {
    const auto [block, rest] = block_and_rest(prefix_ + prefix);
    if (block.empty()) return;
    if (rest.empty()) return ignored_.push_back(block);
    for (const auto& [module, stored] : modules_) {
      if (module.starts_with(rest)) ignored_.push_back(block + std::string(stored));
    }
  }

  void check_unused() const override {
    for (const auto& entry : file_.tensors()) {
      const std::string& name = entry.first;
      const auto covers = [&](const std::string& prefix) { return name.starts_with(prefix); };
      if (!covers(block_and_rest(prefix_).first)) continue;
      if (!taken_.contains(name) && name != gguf::kRopeDivisors && std::ranges::none_of(ignored_, covers))
        fail("{} has the tensor {}, for which its metadata has no place; use the model's safetensors",
             file_.name(), name);
    }
  }

  void replace(std::vector<NamedTensor>&& tensors) override {
    if (tensors.empty()) return;
    fail("the weights of {} cannot be updated, since it is a GGUF file; load the model's safetensors",
         file_.name());
  }

 private:
  [[noreturn]] void lack(const std::string& name) const {
    fail("{} lacks the tensor {}, which its metadata calls for; download or convert it again", file_.name(),
         name);
  }

  // One that GGUF has no word for stays as it is.
  std::string gguf_name(const std::string& name) const {
    const auto [block, rest] = block_and_rest(prefix_ + name);
    const std::size_t end =
        rest.ends_with(".weight") || rest.ends_with(".bias") ? rest.rfind('.') : rest.size();
    const auto module = modules_.find(std::string_view(rest).substr(0, end));
    return module == modules_.end() ? prefix_ + name
                                    : fmt::format("{}{}{}", block, module->second, rest.substr(end));
  }

  // Most files keep the experts' gates apart from what they gate.
  std::vector<std::string> stored_names(const std::string& name) const {
    const std::string stored = gguf_name(name);
    const std::size_t fused = stored.find("gate_up_exps");
    if (fused == std::string::npos || file_.find(stored) != nullptr) return {stored};
    const std::string ending = stored.substr(stored.rfind('_'));
    return {stored.substr(0, fused) + "gate" + ending, stored.substr(0, fused) + "up" + ending};
  }

  StoredRows take(const std::string& name, std::vector<std::int64_t> shape) {
    const std::vector<std::string> names = stored_names(name);
    StoredRows map;
    if (names.size() > 1) map.turn = static_cast<int>(shape[1] /= std::ssize(names));
    if (architecture_.layout_of != nullptr) map.layout = architecture_.layout_of(config_, names[0]);
    for (const std::string& stored : names) {
      const gguf::Tensor* tensor = file_.find(stored);
      if (tensor == nullptr) lack(stored);
      if (squeezed(tensor->shape) != squeezed(shape))
        fail("{}: {} has the shape [{}], but the metadata implies [{}]; download or convert it again",
             file_.name(), stored, fmt::join(tensor->shape, ", "), fmt::join(shape, ", "));
      map.tensors.push_back(tensor);
      taken_.insert(stored);
    }
    return map;
  }

  // Of whole blocks, from value `start` on.
  std::vector<std::uint8_t> read_bytes(const gguf::Tensor& tensor, std::size_t start,
                                       std::size_t count) const {
    const gguf::Type& type = tensor.type;
    std::vector<std::uint8_t> bytes(count / type.block_values * type.block_bytes);
    file_.read(tensor, start / type.block_values * type.block_bytes,
               std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  std::vector<float> read_floats(const gguf::Tensor& tensor, std::size_t start, std::size_t count) const {
    const std::vector<std::uint8_t> bytes = read_bytes(tensor, start, count);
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

  std::optional<CodedMatrix> codes_of(const StoredRows& map, std::size_t cols) const {
    std::vector<const BlockCoding*> codings(map.tensors.size());
    std::ranges::transform(map.tensors, codings.begin(),
                           [](const auto* tensor) { return coding_of(*tensor); });
    if (std::ranges::count(codings, nullptr) > 0) return std::nullopt;
    const auto read = [=, this](int first, int count, CodeRows out) {
      map.for_runs(first, count, [&](std::size_t which, int from, int own, std::int64_t done) {
        codings[which]->decode(read_bytes(*map.tensors[which], from * cols, own * cols),
                               out.from(done * cols));
      });
      map.order_inputs(out.codes, count, cols);
      for (float* scales : {out.steps, out.lows}) map.order_inputs(scales, count, cols / kLeastSpan);
    };
    return CodedMatrix{codings.front()->format.with(codings.back()->format), read};
  }

  RowReader values_of(const StoredRows& map, std::size_t cols, const std::string& name) const {
    if (std::optional<CodedMatrix> coded = codes_of(map, cols)) return widened(std::move(coded->read), cols);
    // Routers are in F32 in every file.
    if (const std::string_view type = map.tensors[0]->type.name;
        type != "BF16" && gguf_name(name).find("ffn_gate_inp") == std::string::npos)
      notify_(fmt::format("weights that are stored as {} are rounded to bf16", type));
    return [=, this](int first, int count, Bf16* out) {
      map.for_runs(first, count, [&](std::size_t which, int from, int own, std::int64_t done) {
        const gguf::Tensor& tensor = *map.tensors[which];
        const std::span rows(out + done * cols, own * cols);
        if (tensor.type.name == "BF16")
          return file_.read(tensor, from * cols * sizeof(Bf16), std::as_writable_bytes(rows));
        std::ranges::transform(read_floats(tensor, from * cols, rows.size()), rows.begin(), to_bf16);
      });
      map.order_inputs(out, count, cols);
    };
  }

  gguf::File file_;
  std::string prefix_;
  const gguf::Architecture& architecture_;
  gguf::Modules modules_;
  Json config_;
  Notify notify_;
  std::set<std::string> taken_;
  std::vector<std::string> ignored_;
};

}  // namespace

std::unique_ptr<Tensors> open_gguf_tensors(const std::filesystem::path& path, const Notify& notify,
                                           const std::string& prefix) {
  return std::make_unique<GgufTensors>(path, notify, prefix);
}

}  // namespace forerun
