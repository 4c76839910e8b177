// An input is a GGUF file. For a split model, the second part follows the text "NEXT PART".
#include <optional>
#include <vector>

#include "harness.h"
#include "io/gguf/file.h"
#include "io/model_files.h"
#include "text/tokenizer.h"

namespace forerun::fuzz {
namespace {

void run(std::string_view input) {
  constexpr std::string_view kSeparator = "NEXT PART";
  static const Folder folder("gguf");
  const std::size_t end = input.find(kSeparator);
  const std::filesystem::path path = folder.write("m-00001-of-00002.gguf", input.substr(0, end));
  folder.write("m-00002-of-00002.gguf",
               end == std::string_view::npos ? "" : input.substr(end + kSeparator.size()));

  std::optional<gguf::File> file;
  accepts([&] { file.emplace(path); });
  if (!file) return;
  for (const auto& [name, tensor] : file->tensors()) {  // what opens must be readable
    std::vector<std::byte> data(tensor.bytes);
    file->read(tensor, 0, data);
  }
  const ModelFiles files(path);
  for (const char* name : {"config.json", "generation_config.json", "tokenizer_config.json"})
    accepts([&] { files.text(name); });
  accepts([&] {
    if (const auto tokenizer = Tokenizer::load(files)) tokenizer->encode("<s>ab ba 12 é", true);
  });
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
