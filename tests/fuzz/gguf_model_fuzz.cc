// An input is the header of a GGUF file, whose model is then loaded.
#include <nlohmann/json.hpp>

#include "backend/reference/reference_backend.h"
#include "harness.h"
#include "io/model_files.h"
#include "models/model.h"
#include "models/registry.h"

namespace forerun::fuzz {
namespace {

void load_model(std::string_view header) {
  constexpr std::size_t kDataBytes = 1 << 16;
  static const Folder folder("gguf-model");
  static const std::unique_ptr<Backend> backend = make_reference_backend();
  // In every float type, 0xbc bytes are a small negative number, as Gated DeltaNet's decay must be.
  const auto path = folder.write("m.gguf", std::string(header).append(kDataBytes, '\xbc'));
  const Notify quiet = [](const std::string&) {};
  accepts([&] {
    const DecoderSpec spec = read_decoder_spec(ModelFiles(path).json("config.json"), "m.gguf");
    const Model model(*backend, spec, *open_stored_tensors(path, Role::kTarget, quiet), quiet);
  });
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::load_model(forerun::fuzz::as_text(data, size));
  return 0;
}
