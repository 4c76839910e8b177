// hub_probe MODEL [--no-weights | --drafter] prints "progress FILE DONE TOTAL" and "note: ..." lines, then
// the model's folder.

#include <iostream>
#include <string_view>

#include "forerun/error.h"
#include "io/hub.h"

int main(int argc, char** argv) {
  using forerun::Hub;
  if (argc < 2) {
    std::cerr << "usage: hub_probe MODEL [--no-weights | --drafter]\n";
    return 2;
  }
  const auto note = [](const std::string& message) {
    std::cout << "note: " << message << '\n' << std::flush;
  };
  const auto progress = [](const std::string& file, std::uint64_t done, std::uint64_t total) {
    std::cout << "progress " << file << ' ' << done << ' ' << total << '\n' << std::flush;
  };
  try {
    const std::string_view flag = argc < 3 ? "" : argv[2];
    Hub hub(note, progress);
    const auto source = hub.open_model(argv[1], flag == "--no-weights" ? Hub::Weights::kNone
                                                : flag == "--drafter"  ? Hub::Weights::kOrTorchArchive
                                                                       : Hub::Weights::kSafetensors);
    std::filesystem::path path;
    hub.attempt([&] { path = source->complete(); });
    hub.move_refs();
    std::cout << path.string() << '\n';
  } catch (const forerun::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
