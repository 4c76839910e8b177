#include "model/gguf_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "io/gguf/architectures.h"
#include "model/gguf_blocks.h"

namespace forerun {
namespace {

// The modules' names in Hugging Face format and in GGUF. Those of a layer follow its number.
const std::map<std::string_view, std::string_view> kGgufModules{
    {"model.embed_tokens", "token_embd"},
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
    {"mlp.experts.gate_up_proj", "ffn_gate_up_exps"},
    {"mlp.experts.down_proj", "ffn_down_exps"},
    {"block_sparse_moe.router.layer", "ffn_gate_inp"},
    {"block_sparse_moe.input_linear", "ffn_gate_up_exps"},
    {"block_sparse_moe.output_linear", "ffn_down_exps"}};

// One that GGUF has no word for stays as it is.
std::string gguf_name(const std::string& name) {
  constexpr std::string_view kLayers = "model.layers.";
  const std::size_t start = name.starts_with(kLayers) ? name.find('.', kLayers.size()) + 1 : 0;
  const std::size_t end =
      name.ends_with(".weight") || name.ends_with(".bias") ? name.rfind('.') : name.size();
  const auto module = kGgufModules.find(std::string_view(name).substr(start, end - start));
  if (module == kGgufModules.end()) return name;
  return fmt::format("{}{}{}", start > 0 ? "blk." + name.substr(kLayers.size(), start - kLayers.size()) : "",
                     module->second, name.ends_with(".bias") ? ".bias" : ".weight");
}

constexpr std::array<std::string_view, 3> kGgufFloats{"F32", "F16", "BF16"};

const BlockCoding* coding_of(const gguf::Tensor& tensor) {
  const auto found = std::ranges::find(block_codings(), tensor.type.name, &BlockCoding::type);
  return found == block_codings().end() ? nullptr : &*found;
}

// Where the rows of a matrix or a stack lie in the file.
struct RowMap {
  std::vector<const gguf::Tensor*> tensors;  // they take turns
  int turn = 0;                              // in rows
  int paired_head = 0;                       // the width of heads whose two halves are interleaved

  int stored_row(int row) const {
    if (paired_head == 0) return row / turn / static_cast<int>(tensors.size()) * turn + row % turn;
    const int element = row % paired_head;
    return row - element + element % (paired_head / 2) * 2 + element / (paired_head / 2);
  }

  // Calls visit(which tensor, its first row, the count, the rows before them) for each run of neighbours.
  template <class Visit>
  void for_runs(int first, int count, Visit visit) const {
    for (int row = first, own = 0; row < first + count; row += own) {
      own = paired_head > 0 ? 1 : std::min(first + count - row, turn - row % turn);
      visit(row / turn % tensors.size(), stored_row(row), own, std::int64_t{row} - first);
    }
  }
};

class GgufTensors final : public Tensors {
 public:
  GgufTensors(const std::filesystem::path& path, const Notify& notify)
      : file_(path),
        paired_head_(gguf::architecture_of(file_).pairs_rows ? gguf::config_of(file_)["head_dim"].get<int>()
                                                             : 0),
        notify_(notify ? each_once(notify) : [](const std::string&) {}) {
    std::vector<std::string_view> supported(kGgufFloats.begin(), kGgufFloats.end());
    for (const BlockCoding& coding : block_codings()) supported.push_back(coding.type);
    for (const auto& [name, tensor] : file_.tensors()) {
      if (std::ranges::count(supported, tensor.type.name) == 0)
        fail("{}: {} is stored as {}, which is not supported; use a file with only these types: {}",
             file_.name(), name, tensor.type.name, fmt::join(supported, ", "));
    }
  }

  bool has(const std::string& name) const override { return file_.find(stored_names(name)[0]) != nullptr; }

  RowReader matrix(const std::string& name, int rows, int cols) override {
    return values_of(take(name, {rows, cols}), cols, name);
  }
  RowReader stack(const std::string& name, int count, int rows, int cols) override {
    return values_of(take(name, {count, rows, cols}), cols, name);
  }
  std::optional<CodedMatrix> coded_matrix(const std::string& name, int rows, int cols) override {
    return codes_of(take(name, {rows, cols}), cols);
  }
  std::optional<CodedMatrix> coded_stack(const std::string& name, int count, int rows, int cols) override {
    return codes_of(take(name, {count, rows, cols}), cols);
  }

  std::vector<float> vector(const std::string& name, int size) override {
    const RowMap map = take(name, {size});
    const std::vector<float> stored = read_floats(*map.tensors[0], 0, size);
    std::vector<float> values(size);
    for (int i = 0; i < size; ++i) values[i] = stored[map.stored_row(i)];
    return values;
  }
  // Only architectures and drafters that are refused in GGUF have such tensors.
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>&) override { lack(name); }
  std::vector<std::int64_t> integers(const std::string& name) override { lack(name); }

  void account_for_the_rest() const override {
    for (const auto& [name, tensor] : file_.tensors()) {
      if (!taken_.contains(name) && name != gguf::kRopeDivisors)
        fail("{} has the tensor {}, for which its metadata has no place; use the model's safetensors",
             file_.name(), name);
    }
  }

  void replace(std::vector<NamedTensor>&&) override {
    fail("the weights of {} cannot be updated, since it is a GGUF file; load the model's safetensors",
         file_.name());
  }

 private:
  [[noreturn]] void lack(const std::string& name) const {
    fail("{} lacks the tensor {}, which its metadata calls for; download or convert it again", file_.name(),
         name);
  }

  // Most files keep the experts' gates apart from what they gate.
  std::vector<std::string> stored_names(const std::string& name) const {
    const std::string stored = gguf_name(name);
    const std::size_t fused = stored.find("gate_up_exps");
    if (fused == std::string::npos || file_.find(stored) != nullptr) return {stored};
    return {stored.substr(0, fused) + "gate_exps.weight", stored.substr(0, fused) + "up_exps.weight"};
  }

  RowMap take(const std::string& name, std::vector<std::int64_t> shape) {
    const std::vector<std::string> names = stored_names(name);
    std::int64_t& rows = shape[shape.size() == 3 ? 1 : 0];
    rows /= std::ssize(names);
    const bool is_turned =
        name.find(".q_proj.") != std::string::npos || name.find(".k_proj.") != std::string::npos;
    RowMap map{.turn = static_cast<int>(rows), .paired_head = is_turned ? paired_head_ : 0};
    for (const std::string& stored : names) {
      const gguf::Tensor* tensor = file_.find(stored);
      if (tensor == nullptr) lack(stored);
      if (tensor->shape != shape)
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

  std::optional<CodedMatrix> codes_of(const RowMap& map, std::size_t cols) const {
    std::vector<const BlockCoding*> codings(map.tensors.size());
    std::ranges::transform(map.tensors, codings.begin(),
                           [](const auto* tensor) { return coding_of(*tensor); });
    if (std::ranges::count(codings, nullptr) > 0) return std::nullopt;
    const auto read = [=, this](int first, int count, CodeRows out) {
      map.for_runs(first, count, [&](std::size_t which, int from, int own, std::int64_t done) {
        codings[which]->decode(read_bytes(*map.tensors[which], from * cols, own * cols),
                               out.from(done * cols));
      });
    };
    return CodedMatrix{codings.front()->format.with(codings.back()->format), read};
  }

  RowReader values_of(const RowMap& map, std::size_t cols, const std::string& name) const {
    if (std::optional<CodedMatrix> coded = codes_of(map, cols)) return widened(std::move(coded->read), cols);
    // Routers are in F32 in every file.
    if (const std::string_view type = map.tensors[0]->type.name;
        type != "BF16" && !gguf_name(name).ends_with("ffn_gate_inp.weight"))
      notify_(fmt::format("weights that are stored as {} are rounded to bf16", type));
    return [=, this](int first, int count, Bf16* out) {
      map.for_runs(first, count, [&](std::size_t which, int from, int own, std::int64_t done) {
        const gguf::Tensor& tensor = *map.tensors[which];
        const std::span rows(out + done * cols, own * cols);
        if (tensor.type.name == "BF16")
          return file_.read(tensor, from * cols * sizeof(Bf16), std::as_writable_bytes(rows));
        std::ranges::transform(read_floats(tensor, from * cols, rows.size()), rows.begin(), to_bf16);
      });
    };
  }

  gguf::File file_;
  int paired_head_;
  Notify notify_;
  std::set<std::string> taken_;
};

}  // namespace

std::unique_ptr<Tensors> open_gguf_tensors(const std::filesystem::path& path, const Notify& notify) {
  return std::make_unique<GgufTensors>(path, notify);
}

}  // namespace forerun
