#include "io/torch_archive.h"

#include <fcntl.h>
#include <zip.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "base/fail.h"
#include "io/descriptor.h"
#include "io/files.h"
#include "io/pickle.h"

namespace forerun {
namespace {

using Kind = PickleValue::Kind;

constexpr const char* kRebuildTensor = "torch._utils._rebuild_tensor_v2";
constexpr const char* kRebuildParameter = "torch._utils._rebuild_parameter";
constexpr std::uint64_t kMaxPickleBytes = 2 << 20;  // a tensor takes about 150 bytes
constexpr std::size_t kMaxRank = 8;
constexpr std::size_t kMaxNameBytes = 256;  // a pickle can repeat a long name at no cost
// Limits the tensors' total size relative to the file's, which shared storages and zero strides can exceed.
constexpr std::uint64_t kMaxGrowth = 8;

struct ElementType {
  const char* dtype;
  std::size_t bytes;
};

const std::map<std::string, ElementType> kStorageTypes = {{"torch.FloatStorage", {"F32", 4}},
                                                          {"torch.HalfStorage", {"F16", 2}},
                                                          {"torch.BFloat16Storage", {"BF16", 2}},
                                                          {"torch.LongStorage", {"I64", 8}},
                                                          {"torch.BoolStorage", {"BOOL", 1}}};

void check_magic(const Descriptor& file) {
  const std::string start = file.read_string(0, std::min<std::uint64_t>(file.size(), 32));
  if (start.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", file.path().string());
  }
  if (start.starts_with('\x80')) {
    fail("{} is in the format of PyTorch before 1.6, not a zip archive; load it and save it again",
         file.path().string());
  }
}

// The entries of the zip archive, which all lie in one top folder of any name.
class ZipArchive {
 public:
  explicit ZipArchive(const fs::path& path)
      : path_(path), zip_(zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard) {
    const char* first = zip_ ? zip_get_name(zip_.get(), 0, 0) : nullptr;
    if (first == nullptr) damaged(path, "it is truncated, or not a zip archive");
    folder_ = first;
    folder_.resize(folder_.find('/') + 1);
  }

  bool has(const std::string& name) const {
    return zip_name_locate(zip_.get(), (folder_ + name).c_str(), 0) >= 0;
  }

  std::string read(const std::string& name, std::uint64_t max_bytes) const {
    zip_stat_t entry;
    if (zip_stat(zip_.get(), (folder_ + name).c_str(), 0, &entry) != 0) damaged(path_, "it lacks {}", name);
    if (entry.size > max_bytes) damaged(path_, "{} claims {} bytes", name, entry.size);
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(zip_.get(), entry.index, 0),
                                                                  zip_fclose);
    std::string content(entry.size, '\0');
    // libzip compares the checksum when a read meets the end. torch.save can be told to leave it zero.
    char beyond = 0;
    if (!file || std::cmp_not_equal(zip_fread(file.get(), content.data(), entry.size), entry.size) ||
        (entry.crc != 0 && zip_fread(file.get(), &beyond, 1) != 0)) {
      damaged(path_, "{} is cut short or fails its checksum", name);
    }
    return content;
  }

 private:
  fs::path path_;
  std::unique_ptr<zip_t, decltype(&zip_discard)> zip_;
  std::string folder_;  // with its slash
};

// A tensor as a part of a storage. The offset and strides count elements, and no number is negative.
struct View {
  std::string storage;
  ElementType type;
  std::int64_t offset;
  std::vector<std::int64_t> shape, strides;
};

// Finds the view in the calls that would rebuild one tensor.
class ViewReader {
 public:
  ViewReader(const Pickle& pickle, const std::string& name, const fs::path& path)
      : pickle_(pickle), name_(name), path_(path) {}

  View read(const PickleValue& value) const {
    const PickleValue& tensor =
        calls(value, kRebuildParameter) ? item(item(value, 1, Kind::kTuple), 0, Kind::kCall) : value;
    // (storage, offset, shape, strides, requires_grad, hooks). A seventh argument may flag a lazy negation.
    if (!calls(tensor, kRebuildTensor)) refuse();
    const PickleValue& arguments = item(tensor, 1, Kind::kTuple);
    if (arguments.items.size() != 6) refuse();
    // ("storage", type, key, device, elements)
    const PickleValue& id = item(item(arguments, 0, Kind::kPersistentId), 0, Kind::kTuple);
    const auto type = kStorageTypes.find(item(id, 1, Kind::kGlobal).text);
    if (type == kStorageTypes.end()) refuse();
    View view{item(id, 2, Kind::kText).text, type->second, count(arguments, 1), counts(arguments, 2),
              counts(arguments, 3)};
    if (view.shape.size() != view.strides.size() || view.storage.size() > kMaxNameBytes) refuse();
    return view;
  }

 private:
  [[noreturn]] void refuse() const {
    fail("{}: {} is not a plain tensor; save the model's state_dict alone", path_.string(), name_);
  }

  const PickleValue& item(const PickleValue& parent, std::size_t i, Kind kind) const {
    if (i >= parent.items.size() || pickle_.values[parent.items[i]].kind != kind) refuse();
    return pickle_.values[parent.items[i]];
  }

  bool calls(const PickleValue& value, const char* global) const {
    return value.kind == Kind::kCall && item(value, 0, Kind::kGlobal).text == global;
  }

  std::int64_t count(const PickleValue& parent, std::size_t i) const {
    const std::int64_t value = item(parent, i, Kind::kInteger).integer;
    if (value < 0) damaged(path_, "tensor {} has a negative offset, size or stride", name_);
    return value;
  }

  std::vector<std::int64_t> counts(const PickleValue& parent, std::size_t i) const {
    const PickleValue& tuple = item(parent, i, Kind::kTuple);
    if (tuple.items.size() > kMaxRank) refuse();
    std::vector<std::int64_t> values(tuple.items.size());
    for (std::size_t axis = 0; axis < values.size(); ++axis) values[axis] = count(tuple, axis);
    return values;
  }

  const Pickle& pickle_;
  const std::string& name_;
  const fs::path& path_;
};

// Returns the views by storage key, then by tensor name.
std::map<std::string, std::map<std::string, View>> read_views(const ZipArchive& archive,
                                                              const fs::path& path) {
  std::set<std::string> allowed = {kRebuildTensor, kRebuildParameter};
  for (const auto& [global, type] : kStorageTypes) allowed.insert(global);
  const Pickle pickle = parse_pickle(archive.read("data.pkl", kMaxPickleBytes), allowed, path.string());
  const PickleValue& dict = pickle.values[pickle.root];
  if (dict.kind != Kind::kDict) fail("{} does not hold a dict; save the model's state_dict", path.string());
  std::map<std::string, std::map<std::string, View>> views;
  for (std::size_t i = 0; i < dict.items.size(); i += 2) {
    const PickleValue& key = pickle.values[dict.items[i]];
    if (key.kind != Kind::kText || key.text.size() > kMaxNameBytes)
      fail("{} has a key that is not a name; save the model's state_dict", path.string());
    const View view = ViewReader(pickle, key.text, path).read(pickle.values[dict.items[i + 1]]);
    views[view.storage].emplace(key.text, view);
  }
  return views;
}

// Returns UINT64_MAX on overflow.
std::uint64_t count_bytes(const View& view) {
  if (std::ranges::count(view.shape, 0) > 0) return 0;
  std::uint64_t bytes = view.type.bytes;
  for (const std::int64_t extent : view.shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return UINT64_MAX;
  }
  return bytes;
}

// The view must not be empty.
bool lies_within(const View& view, std::string_view storage) {
  std::uint64_t last = view.offset;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    std::uint64_t reach = 0;
    if (__builtin_mul_overflow(view.shape[axis] - 1, view.strides[axis], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  return last < storage.size() / view.type.bytes;
}

// Copies a view that lies within its storage and is not empty.
void gather(const View& view, std::string_view storage, std::span<std::byte> out) {
  // The axes from `outer` on are contiguous, and make up a run of elements.
  std::size_t outer = view.shape.size();
  std::int64_t run = 1;
  while (outer > 0 && view.strides[outer - 1] == run) run *= view.shape[--outer];
  const std::size_t run_bytes = run * view.type.bytes;
  for (std::size_t i = 0; i < out.size() / run_bytes; ++i) {
    std::size_t element = view.offset, rest = i;
    for (std::size_t axis = outer; axis-- > 0; rest /= view.shape[axis])
      element += rest % view.shape[axis] * view.strides[axis];
    std::memcpy(out.data() + i * run_bytes, storage.data() + element * view.type.bytes, run_bytes);
  }
}

}  // namespace

std::map<std::string, NamedTensor> read_torch_archive(const fs::path& path) {
  const Descriptor file(path, O_RDONLY);
  check_magic(file);
  const ZipArchive archive(path);
  if (archive.has("byteorder") && archive.read("byteorder", file.size()) != "little")
    fail("{} is not little-endian; use a safetensors copy of the weights", path.string());

  std::uint64_t room = kMaxGrowth * file.size();
  // One limit for all storages, since zip entries may overlap and each inflate the same bytes (a zip bomb).
  std::uint64_t unread = room;
  std::map<std::string, NamedTensor> tensors;
  for (const auto& [key, views] : read_views(archive, path)) {
    const std::string storage = archive.read("data/" + key, unread);
    unread -= storage.size();
    for (const auto& [name, view] : views) {
      const std::uint64_t bytes = count_bytes(view);
      if (bytes > 0 && !lies_within(view, storage))
        damaged(path, "tensor {} reaches beyond its storage", name);
      if (bytes > room) {
        fail(
            "{}: tensor {} takes the weights beyond {} times the file's size; use a safetensors copy of them",
            path.string(), name, kMaxGrowth);
      }
      room -= bytes;
      NamedTensor tensor{name, view.type.dtype, view.shape, std::vector<std::byte>(bytes)};
      if (bytes > 0) gather(view, storage, tensor.data);
      if (!tensors.emplace(name, std::move(tensor)).second) damaged(path, "it has tensor {} twice", name);
    }
  }
  return tensors;
}

}  // namespace forerun
