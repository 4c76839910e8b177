// hub_probe MODEL [--no-weights | --drafter] prints "progress FILE DONE TOTAL" lines, then the model's
// folder.

#include <iostream>
#include <string_view>

#include "forerun/error.h"
#include "io/hub.h"

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: hub_probe MODEL [--no-weights | --drafter]\n";
    return 2;
  }
  const auto print = [](const forerun::DownloadProgress& progress) {
    std::cout << "progress " << progress.file << ' ' << progress.done << ' ' << progress.total << '\n'
              << std::flush;
  };
  try {
    const std::string_view flag = argc < 3 ? "" : argv[2];
    const forerun::HubRequest request{
        .weights = flag != "--no-weights", .on_progress = print, .or_torch_archive = flag == "--drafter"};
    std::cout << forerun::resolve_model(argv[1], request).string() << '\n';
  } catch (const forerun::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
