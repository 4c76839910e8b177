// An input that contains "weight_map" is the index of two good shards. Any other is model.safetensors.
#include "io/safetensors.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "harness.h"

namespace forerun::fuzz {
namespace {

// Treats the first line as the header, and prepends its length, or most mutations would fail that check.
std::string framed(std::string_view lines) {
  const std::size_t end = std::min(lines.find('\n'), lines.size());
  return bytes_of<std::uint64_t>(end)
      .append(lines.substr(0, end))
      .append(lines.substr(std::min(end + 1, lines.size())));
}

struct Shards : Folder {
  Shards() : Folder("shards") {
    write("a.safetensors", framed("{\"x\":{\"dtype\":\"F16\",\"shape\":[2],\"data_offsets\":[0,4]}}\n0123"));
    write("b.safetensors", framed("{\"y\":{\"dtype\":\"U8\",\"shape\":[],\"data_offsets\":[0,1]}}\n0"));
  }
};

// Reading is outside accepts(): what opens must be readable.
void open_and_read(const Folder& folder) {
  std::optional<Checkpoint> checkpoint;
  accepts([&] { checkpoint.emplace(folder.path()); });
  if (!checkpoint) return;
  for (const std::string& name : checkpoint->names()) {
    const StoredTensor& tensor = *checkpoint->find(name);
    std::vector<std::byte> data(tensor.bytes);
    checkpoint->read(tensor, 0, data);
  }
}

void run(std::string_view input) {
  static const Shards shards;
  static const Folder single("single");
  if (input.find("weight_map") != std::string_view::npos) {
    shards.write(kShardIndexFile, input);
    open_and_read(shards);
  } else {
    single.write(kWeightsFile, input.starts_with('{') ? framed(input) : std::string(input));
    open_and_read(single);
  }
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
