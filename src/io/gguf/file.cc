#include "io/gguf/file.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "base/check.h"
#include "base/fail.h"
#include "io/gguf/names.h"

namespace forerun::gguf {
namespace {

constexpr std::string_view kMagic = "GGUF";
// Sanity limits, each far above any real model's needs.
constexpr std::uint64_t kMaxKeys = 4096;
constexpr std::uint64_t kMaxTensors = 1 << 17;
constexpr std::uint64_t kLongestName = 1024;
constexpr std::uint64_t kLongestList = 1 << 22;
constexpr std::uint64_t kLongestHeader = 1 << 28;

constexpr std::array kTypes = std::to_array<Type>(
    {{0, "F32", 1, 4},         {1, "F16", 1, 2},         {2, "Q4_0", 32, 18},     {3, "Q4_1", 32, 20},
     {6, "Q5_0", 32, 22},      {7, "Q5_1", 32, 24},      {8, "Q8_0", 32, 34},     {10, "Q2_K", 256, 84},
     {11, "Q3_K", 256, 110},   {12, "Q4_K", 256, 144},   {13, "Q5_K", 256, 176},  {14, "Q6_K", 256, 210},
     {15, "Q8_K", 256, 292},   {16, "IQ2_XXS", 256, 66}, {17, "IQ2_XS", 256, 74}, {18, "IQ3_XXS", 256, 98},
     {19, "IQ1_S", 256, 50},   {20, "IQ4_NL", 32, 18},   {21, "IQ3_S", 256, 110}, {22, "IQ2_S", 256, 82},
     {23, "IQ4_XS", 256, 136}, {24, "I8", 1, 1},         {25, "I16", 1, 2},       {26, "I32", 1, 4},
     {27, "I64", 1, 8},        {28, "F64", 1, 8},        {29, "IQ1_M", 256, 56},  {30, "BF16", 1, 2},
     {34, "TQ1_0", 256, 54},   {35, "TQ2_0", 256, 66},   {39, "MXFP4", 32, 17},   {40, "NVFP4", 64, 36},
     {41, "Q1_0", 128, 18}});

// The types of metadata values.
enum Kind : std::uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kList, kU64, kI64, kF64 };

// Reads a header from front to back. Every length is checked against the file's size before it is used.
class Cursor {
 public:
  Cursor(const Descriptor& file, std::uint64_t offset, BeforeRead before_read = {})
      : file_(file), size_(file.size()), offset_(offset), before_read_(std::move(before_read)) {}

  std::uint64_t offset() const { return offset_; }
  std::uint64_t size() const { return size_; }

  template <class... Args>
  [[noreturn]] void damaged(fmt::format_string<Args...> reason, Args&&... args) const {
    forerun::damaged(file_.path(), reason, std::forward<Args>(args)...);
  }

  // The view is valid until the next call.
  std::string_view bytes(std::uint64_t count) {
    constexpr std::uint64_t kChunk = 1 << 16;
    if (count > kLongestHeader - offset_) damaged("its header claims more than {} bytes", kLongestHeader);
    if (offset_ + count > size_) damaged("it is truncated to {} bytes, in its header", size_);
    if (count > ahead_.size()) {
      buffer_.resize(std::min(std::max(count, kChunk), size_ - offset_));
      if (before_read_) before_read_(offset_, buffer_.size());
      file_.read(offset_, std::as_writable_bytes(std::span(buffer_)));
      ahead_ = buffer_;
    }
    const std::string_view taken = ahead_.substr(0, count);
    ahead_.remove_prefix(count);
    offset_ += count;
    return taken;
  }

  template <class T>
  T take() {
    T value{};
    bytes(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  template <class T = std::uint64_t>
  T count(std::uint64_t limit, std::string_view things) {
    const T value = take<T>();
    if (value > limit) damaged("it claims {} {}, where the limit is {}", value, things, limit);
    return value;
  }

  std::string_view string() { return bytes(take<std::uint64_t>()); }
  std::string name() { return as_utf8(bytes(count(kLongestName, "bytes for a name"))); }

  // Reads a number, and passes it to visit() in the C++ type that matches `kind`.
  auto number(std::uint32_t kind, const std::string& key, auto visit) {
    switch (kind) {
      case kU8:
        return visit(take<std::uint8_t>());
      case kI8:
        return visit(take<std::int8_t>());
      case kU16:
        return visit(take<std::uint16_t>());
      case kI16:
        return visit(take<std::int16_t>());
      case kU32:
        return visit(take<std::uint32_t>());
      case kI32:
        return visit(take<std::int32_t>());
      case kU64:
        return visit(take<std::uint64_t>());
      case kI64:
        return visit(take<std::int64_t>());
      case kF32:
        return visit(take<float>());
      case kF64:
        return visit(take<double>());
      case kBool:
        return visit(take<std::uint8_t>() != 0);
      default:
        damaged("{} has a value of the unknown kind {}", key, kind);
    }
  }

  Json scalar(std::uint32_t kind, const std::string& key) {
    if (kind == kString) return as_utf8(string());
    return number(kind, key, [](auto value) {
      const auto real = static_cast<double>(value);
      return std::isfinite(real) ? Json(value) : Json(fmt::format("{}", real));  // numeric fields refuse it
    });
  }

  List skip_list(const std::string& key) {
    const List list{take<std::uint32_t>(), count(kLongestList, "entries in a list"), offset_};
    for (std::uint64_t i = 0; i < list.count; ++i)
      list.kind == kString ? void(string()) : number(list.kind, key, [](auto) {});
    return list;
  }

 private:
  // Replaces invalid UTF-8: errors quote these strings, and dumping JSON throws on such bytes.
  static std::string as_utf8(std::string_view text) {
    if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 128; })) return std::string(text);
    return Json::parse(dump_json(text)).get<std::string>();
  }

  const Descriptor& file_;
  std::uint64_t size_;
  std::uint64_t offset_;
  BeforeRead before_read_;
  std::string buffer_;
  std::string_view ahead_;  // the buffer's unread end
};

struct Header {
  Json metadata = Json::object();
  std::map<std::string, List> lists;
  std::map<std::string, Tensor> tensors;
};

void read_magic(Cursor& in, const std::string& path) {
  const std::string_view magic = in.bytes(kMagic.size());
  if (magic == "vers")
    fail("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", path);
  if (magic != kMagic) in.damaged("it does not start with a GGUF header");
  const auto version = in.take<std::uint32_t>();
  if (version != 0 && version % (1 << 24) == 0) fail("{} is big-endian; use a little-endian copy", path);
  if (version != 2 && version != 3)
    fail("{} has GGUF version {}, but must have 2 or 3; use another copy of the model", path, version);
}

Tensor read_tensor(Cursor& in, const std::string& name, const std::string& path) {
  std::vector<std::int64_t> shape(in.count<std::uint32_t>(4, "dimensions"));
  std::int64_t values = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    shape[i] = in.take<std::int64_t>();
    if (shape[i] <= 0 || __builtin_mul_overflow(values, shape[i], &values) || values > INT64_MAX / 8)
      in.damaged("the shape of tensor {} is empty or overflows", name);
  }
  const auto id = in.take<std::uint32_t>();
  const auto* type = std::ranges::find(kTypes, id, &Type::id);
  if (type == kTypes.end())
    fail("{}: tensor {} has the unknown type {}; use another quantisation, such as Q4_K_M", path, name, id);
  if (shape.empty() || shape.back() % type->block_values != 0)
    in.damaged("the rows of tensor {} are not whole blocks of {}", name, type->name);
  return {.type = *type,
          .shape = shape,
          .bytes = static_cast<std::uint64_t>(values / type->block_values * type->block_bytes),
          .offset = in.take<std::uint64_t>()};
}

// Makes the tensors' offsets absolute, and checks them. As stored, they count from the header's aligned end.
void place_tensors(Header& header, const Cursor& in, const std::string& path) {
  const Fields fields(header.metadata, path + ": ");
  const auto alignment = static_cast<std::uint64_t>(fields.count("general.alignment", 32));
  if (!std::has_single_bit(alignment)) fields.refuse("general.alignment", "a power of two");
  const std::uint64_t start = (in.offset() + alignment - 1) / alignment * alignment;
  std::vector<std::tuple<std::uint64_t, std::uint64_t, std::string_view>> places;
  for (auto& [name, tensor] : header.tensors) {
    if (tensor.offset % alignment != 0 || tensor.offset > INT64_MAX / 2)
      in.damaged("tensor {} has the offset {}, with an alignment of {}", name, tensor.offset, alignment);
    places.emplace_back(tensor.offset += start, tensor.bytes, name);
  }
  std::sort(places.begin(), places.end());
  std::uint64_t end = 0;
  for (const auto& [offset, bytes, name] : places) {
    if (offset < end) in.damaged("tensor {} overlaps another", name);
    end = offset + bytes;
  }
  if (end > in.size()) in.damaged("it is truncated to {} of {} bytes", in.size(), end);
}

Header read_header(const Descriptor& file, const BeforeRead& before_read = {}) {
  const std::string path = file.path().string();
  Cursor in(file, 0, before_read);
  read_magic(in, path);
  const std::uint64_t tensors = in.count(kMaxTensors, "tensors");
  const std::uint64_t keys = in.count(kMaxKeys, "keys");
  Header header;
  for (std::uint64_t i = 0; i < keys; ++i) {
    const std::string key = in.name();
    if (header.metadata.contains(key)) in.damaged("it has the key {} twice", key);
    const auto kind = in.take<std::uint32_t>();
    if (kind == kList) header.lists[key] = in.skip_list(key);
    header.metadata[key] = kind == kList ? Json::array({"..."}) : in.scalar(kind, key);
  }
  for (std::uint64_t i = 0; i < tensors; ++i) {
    const std::string name = in.name();
    if (!header.tensors.emplace(name, read_tensor(in, name, path)).second)
      in.damaged("it has tensor {} twice", name);
  }
  place_tensors(header, in, path);
  return header;
}

}  // namespace

bool is_file(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return false;
  std::string start(kMagic.size(), '\0');
  std::ifstream(path).read(start.data(), std::ssize(start));
  return start == kMagic || path.extension() == kExtension;
}

std::map<std::string, Tensor> scan_header(const Descriptor& file, const BeforeRead& before_read) {
  return read_header(file, before_read).tensors;
}

File::File(const fs::path& path) {
  Header first = read_header(parts_.emplace_back(path, O_RDONLY));
  metadata_ = std::make_shared<const Json>(std::move(first.metadata));
  lists_ = std::move(first.lists);
  tensors_ = std::move(first.tensors);

  const int count = metadata().integer("split.count").value_or(1);
  if (count <= 1) return;
  const std::vector<std::string> names = parts_of(name());
  if (std::ssize(names) != count)
    fail("{} is one of {} parts; give them their names back, which end like -00001-of-{:05}.gguf", name(),
         count, count);
  if (metadata().integer("split.no") != 0) fail("{} is not the first part; name {}", name(), names[0]);
  for (int part = 1; part < count; ++part) {
    if (!is_present(names[part])) fail("{} is missing; download all {} parts", names[part], count);
    Header next = read_header(parts_.emplace_back(names[part], O_RDONLY));
    for (auto& [tensor_name, tensor] : next.tensors) tensor.part = part;
    tensors_.merge(next.tensors);  // duplicates stay in next.tensors
    const Fields own(next.metadata, names[part] + ": ");
    if (own.integer("split.no") != part || own.integer("split.count") != count || !next.tensors.empty())
      fail("{} does not continue {}; download all parts from the same revision", names[part], name());
  }
  if (const int promised = metadata().count("split.tensors.count"); promised != std::ssize(tensors_))
    fail("{} and its parts have {} of {} tensors; download all from the same revision", name(),
         tensors_.size(), promised);
}

const List* File::find_list(const std::string& key, bool of_strings) const {
  if (metadata().find(key) == nullptr) return nullptr;
  const auto found = lists_.find(key);
  if (found == lists_.end() || (found->second.kind == kString) != of_strings)
    metadata().refuse(key, of_strings ? "a list of strings" : "a list of numbers");
  return &found->second;
}

std::vector<std::string> File::strings(const std::string& key) const {
  const List* list = find_list(key, true);
  if (list == nullptr) return {};
  Cursor in(parts_[0], list->offset);
  std::vector<std::string> values(list->count);
  for (std::string& value : values) value = in.string();
  return values;
}

std::vector<double> File::numbers(const std::string& key) const {
  const List* list = find_list(key, false);
  if (list == nullptr) return {};
  Cursor in(parts_[0], list->offset);
  std::vector<double> values(list->count);
  for (double& value : values) {
    value = in.number(list->kind, key, [](auto number) { return static_cast<double>(number); });
    if (std::isnan(value)) in.damaged("{} holds a NaN", key);
  }
  return values;
}

std::vector<std::int64_t> File::integers(const std::string& key) const {
  const List* list = find_list(key, false);
  if (list == nullptr) return {};
  if (list->kind == kF32 || list->kind == kF64) metadata().refuse(key, "a list of whole numbers");
  Cursor in(parts_[0], list->offset);
  std::vector<std::int64_t> values(list->count);
  for (std::int64_t& value : values)
    value = in.number(list->kind, key, [](auto number) { return static_cast<std::int64_t>(number); });
  return values;
}

const Tensor* File::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

void File::read(const Tensor& tensor, std::uint64_t byte_offset, std::span<std::byte> out) const {
  FORERUN_CHECK(byte_offset <= tensor.bytes && out.size() <= tensor.bytes - byte_offset);
  parts_[tensor.part].read(tensor.offset + byte_offset, out);
}

}  // namespace forerun::gguf
