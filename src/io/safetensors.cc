#include "io/safetensors.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/bf16.h"
#include "base/check.h"
#include "base/fail.h"
#include "io/files.h"
#include "io/torch_archive.h"

namespace forerun {
namespace {

// Headers and indexes reach 100,000 keys, too many for Json's linear lookup. Parsing and destroying a value
// do not recurse, and nothing here copies or prints one, so its depth needs no limit.
using SortedJson = nlohmann::json;
using Tensors = std::map<std::string, StoredTensor>;

static_assert(std::endian::native == std::endian::little);

constexpr std::uint64_t kLengthBytes = 8;               // the header's length comes first
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

bool is_file(const fs::path& path) {
  std::error_code error;
  return is_present(path) && fs::is_regular_file(path, error);
}

SortedJson parse_object(std::string_view text, const fs::path& path, std::string_view part) {
  SortedJson value = SortedJson::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!value.is_object()) damaged(path, "{} is not a JSON object", part);
  return value;
}

std::string read_header_text(const Descriptor& file) {
  const std::uint64_t size = file.size();
  const std::string start = file.read_string(0, std::min<std::uint64_t>(size, 32));
  if (start.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", file.path().string());
  }
  if (size < kLengthBytes) damaged(file.path(), "it is truncated to {} bytes", size);
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) damaged(file.path(), "it does not start with a safetensors header");
  if (length > size - kLengthBytes) damaged(file.path(), "it is truncated to {} bytes, in its header", size);
  return file.read_string(kLengthBytes, length);
}

std::vector<std::int64_t> read_counts(const SortedJson& entry, const char* key, const std::string& name,
                                      const fs::path& path) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) damaged(path, "tensor {} has no {}", name, key);
  std::vector<std::int64_t> counts;
  for (const SortedJson& count : *list) {
    if (!count.is_number_unsigned() || !std::in_range<std::int64_t>(count.get<std::uint64_t>())) {
      damaged(path, "the {} of tensor {} must be whole numbers from 0 to 2^63 - 1", key, name);
    }
    counts.push_back(count.get<std::int64_t>());
  }
  return counts;
}

std::int64_t count_bits(const StoredTensor& tensor, const std::string& name, const fs::path& path) {
  static const std::map<std::string_view, int> kBits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},          {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"U16", 16},
      {"I16", 16},    {"F16", 16},    {"BF16", 16},   {"U32", 32},        {"I32", 32},        {"F32", 32},
      {"U64", 64},    {"I64", 64},    {"F64", 64},    {"C64", 64}};
  const auto known = kBits.find(tensor.dtype);
  if (known == kBits.end()) {
    fail("tensor {} in {} has the unknown dtype {}; use a BF16, F16 or F32 copy of the model", name,
         path.string(), tensor.dtype);
  }
  std::int64_t bits = known->second;
  for (const std::int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(bits, extent, &bits)) damaged(path, "the shape of tensor {} overflows", name);
  }
  return bits;
}

StoredTensor read_entry(const SortedJson& entry, const std::string& name, std::uint64_t data_start,
                        const fs::path& path) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) damaged(path, "tensor {} has no dtype", name);
  StoredTensor tensor{.dtype = dtype->get<std::string>(), .shape = read_counts(entry, "shape", name, path)};
  const std::vector<std::int64_t> range = read_counts(entry, "data_offsets", name, path);
  if (range.size() != 2 || range[0] > range[1]) {
    damaged(path, "the data_offsets of tensor {} are not a start and an end", name);
  }
  tensor.offset = data_start + range[0];
  tensor.bytes = range[1] - range[0];
  const std::int64_t bits = count_bits(tensor, name, path);
  if (bits % 8 != 0 || std::cmp_not_equal(bits / 8, tensor.bytes)) {
    damaged(path, "tensor {} is {} [{}], which disagrees with its {} bytes", name, tensor.dtype,
            fmt::join(tensor.shape, ", "), tensor.bytes);
  }
  return tensor;
}

// The format requires that the tensors cover the rest of the file exactly once.
void check_coverage(const Tensors& tensors, std::uint64_t data_start, const Descriptor& file) {
  std::vector<std::tuple<std::uint64_t, std::size_t, std::string_view>> places;
  for (const auto& [name, tensor] : tensors) places.emplace_back(tensor.offset, tensor.bytes, name);
  std::sort(places.begin(), places.end());
  std::uint64_t end = data_start;
  for (const auto& [offset, bytes, name] : places) {
    if (offset < end) damaged(file.path(), "tensor {} overlaps another", name);
    if (offset > end) damaged(file.path(), "there is a gap before tensor {}", name);
    end += bytes;
  }
  const std::uint64_t size = file.size();
  if (size < end) damaged(file.path(), "it is truncated to {} of {} bytes", size, end);
  if (size > end) damaged(file.path(), "it has {} bytes where its header describes {}", size, end);
}

Tensors read_header(const Descriptor& file) {
  const std::string text = read_header_text(file);
  const SortedJson header = parse_object(text, file.path(), "its header");
  const std::uint64_t data_start = kLengthBytes + text.size();
  Tensors tensors;
  for (const auto& [name, entry] : header.get_ref<const SortedJson::object_t&>()) {
    if (name != "__metadata__") tensors.emplace(name, read_entry(entry, name, data_start, file.path()));
  }
  check_coverage(tensors, data_start, file);
  return tensors;
}

[[noreturn]] void explain_missing_weights(const fs::path& folder) {
  std::error_code error;
  std::map<fs::path, std::string> by_extension;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    by_extension[entry->path().extension()] = entry->path().filename();
  }
  if (error) fail("cannot read the model folder {}: {}", folder.string(), error.message());
  const std::string lack = fmt::format("{} has no {} or {}", folder.string(), kWeightsFile, kShardIndexFile);
  if (by_extension.contains(".safetensors")) {
    fail("{}, and {} cannot stand in for them; download the rest of the model, in Hugging Face format", lack,
         by_extension[".safetensors"]);
  }
  if (is_file(folder / "pytorch_model.bin") || is_file(folder / "pytorch_model.bin.index.json")) {
    fail("{}, only pytorch_model.bin; convert it: load the model in transformers and call save_pretrained",
         lack);
  }
  fail("{}; download the model's weights into it", lack);
}

// Returns `usual`, except in a ModelSlim checkpoint, whose file names vary with the quantisation format.
std::string weights_name(const fs::path& folder, const char* usual, std::string_view ending) {
  if (!is_file(folder / kModelSlimFile)) return usual;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    std::string name = path.filename().string();
    if (name.starts_with("quant_model_weight") && name.ends_with(ending)) return name;
  }
  return usual;
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& folder, bool or_torch_archive) {
  const std::string index = weights_name(folder, kShardIndexFile, ".safetensors.index.json");
  const std::string single = weights_name(folder, kWeightsFile, ".safetensors");
  if (!is_file(folder / index)) {
    if (or_torch_archive && !is_file(folder / single) && is_file(folder / kTorchArchiveFile)) {
      for (auto& [name, tensor] : read_torch_archive(folder / kTorchArchiveFile)) hold(std::move(tensor));
      return;
    }
    if (!is_file(folder / single)) explain_missing_weights(folder);
    tensors_ = read_header(shards_.emplace_back(folder / single, O_RDONLY));
    return;
  }
  for (const auto& [shard, supplied] : read_shard_index(folder / index)) {
    const fs::path path = folder / shard;
    if (!is_file(path)) fail("{} is missing, and {} names it; download it", path.string(), index);
    Tensors held = read_header(shards_.emplace_back(path, O_RDONLY));
    for (const std::string& name : supplied) {
      auto node = held.extract(name);
      if (!node) {
        fail("{} lacks tensor {}, which {} places there; download both from the same revision", path.string(),
             name, index);
      }
      node.mapped().shard = shards_.size() - 1;
      tensors_.insert(std::move(node));
    }
  }
}

Checkpoint Checkpoint::of_file(const fs::path& path) {
  Checkpoint checkpoint;
  checkpoint.tensors_ = read_header(checkpoint.shards_.emplace_back(path, O_RDONLY));
  return checkpoint;
}

const StoredTensor* Checkpoint::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) names.push_back(name);
  return names;
}

void Checkpoint::read(const StoredTensor& tensor, std::size_t byte_offset, std::span<std::byte> out) const {
  FORERUN_CHECK(byte_offset <= tensor.bytes && out.size() <= tensor.bytes - byte_offset);
  if (tensor.held.size() < tensor.bytes) return shards_[tensor.shard].read(tensor.offset + byte_offset, out);
  std::copy_n(tensor.held.data() + byte_offset, out.size(), out.data());
}

std::vector<std::uint8_t> Checkpoint::rows(const StoredTensor& tensor, int first, int count,
                                           std::size_t row_bytes) const {
  std::vector<std::uint8_t> bytes(count * row_bytes);
  read(tensor, first * row_bytes, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::vector<float> Checkpoint::floats(const StoredTensor& tensor, std::size_t start,
                                      std::size_t count) const {
  std::vector<float> values(count);
  if (tensor.dtype == "F32") {
    read(tensor, start * sizeof(float), std::as_writable_bytes(std::span(values)));
    return values;
  }
  std::vector<std::uint16_t> halves(count);
  read(tensor, start * sizeof(std::uint16_t), std::as_writable_bytes(std::span(halves)));
  const bool ieee = tensor.dtype == "F16";
  std::ranges::transform(halves, values.begin(),
                         [=](std::uint16_t half) { return ieee ? half_to_float(half) : to_float({half}); });
  return values;
}

void Checkpoint::check_still_there(const std::string& name) const {
  const StoredTensor* tensor = find(name);
  if (tensor != nullptr && tensor->held.size() < tensor->bytes && shards_[tensor->shard].has_changed())
    fail(
        "{} has been overwritten, so {} cannot be read again; update all of its tensors, or start a new "
        "engine",
        shards_[tensor->shard].path().string(), name);
}

void Checkpoint::hold(NamedTensor tensor) {
  tensors_[tensor.name] = {.dtype = tensor.dtype,
                           .shape = tensor.shape,
                           .bytes = tensor.data.size(),
                           .held = std::move(tensor.data)};
}

void Checkpoint::rename(std::string (*name_for)(const std::string& name)) {
  Tensors renamed;
  for (auto& [name, tensor] : tensors_) {
    if (!renamed.emplace(name_for(name), std::move(tensor)).second)
      fail("the weights have {} under two names; keep only one", name_for(name));
  }
  tensors_ = std::move(renamed);
}

std::map<std::string, std::vector<std::string>> read_shard_index(const fs::path& path) {
  const SortedJson index = parse_object(repair_python_json(read_text(path)), path, "its content");
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) damaged(path, "it has no weight_map");
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, shard] : map->get_ref<const SortedJson::object_t&>()) {
    if (!shard.is_string()) damaged(path, "it gives no file for tensor {}", name);
    shards[shard.get<std::string>()].push_back(name);
  }
  for (const auto& [shard, supplied] : shards) {
    const fs::path file = shard;
    const bool climbs = std::find(file.begin(), file.end(), "..") != file.end();
    if (climbs || file.is_absolute() || !file.has_filename() || shard.find('\0') != std::string::npos) {
      damaged(path, "the shard \"{}\" is not a file inside the model's folder", shard);
    }
  }
  return shards;
}

}  // namespace forerun
