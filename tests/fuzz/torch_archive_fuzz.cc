// An input that starts with "PK" is the whole archive. Any other is the pickle in an archive that is good
// otherwise, since few mutations of a zip file get past its directory and checksums.
#include "io/torch_archive.h"

#include <utility>

#include "harness.h"

namespace forerun::fuzz {
namespace {

// Nothing is compressed, and checksums are zero, as torch.save can leave them.
std::string zip(std::initializer_list<std::pair<std::string_view, std::string_view>> files) {
  const auto u16 = bytes_of<std::uint16_t>;
  const auto u32 = bytes_of<std::uint32_t>;
  const auto zeros = [](std::size_t count) { return std::string(count, '\0'); };
  std::string body, directory;
  for (const auto& [name, content] : files) {
    const std::string fields = zeros(14) + u32(content.size()) + u32(content.size()) + u16(name.size());
    directory.append("PK\1\2" + zeros(2) + fields + zeros(12) + u32(body.size())).append(name);
    body.append("PK\3\4" + fields + zeros(2)).append(name).append(content);
  }
  return body + directory + "PK\5\6" + zeros(4) + u16(files.size()) + u16(files.size()) +
         u32(directory.size()) + u32(body.size()) + zeros(2);
}

std::string wrapped(std::string_view pickle) {
  return zip({{"m/data.pkl", pickle},
              {"m/byteorder", "little"},
              {"m/data/0", std::string(96, 'a')},
              {"m/data/1", std::string(17, 'b')},
              {"m/data/2", ""}});
}

void run(std::string_view input) {
  static const Folder folder("archive");
  // Self-check: a bug in zip() would get every input refused before its pickle is parsed.
  static const bool wraps_well = read_torch_archive(folder.write(kTorchArchiveFile, wrapped("}."))).empty();
  FORERUN_CHECK(wraps_well);
  const std::string archive = input.starts_with("PK") ? std::string(input) : wrapped(input);
  accepts([&] { read_torch_archive(folder.write(kTorchArchiveFile, archive)); });
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
