// hub_probe MODEL [--no-weights] prints "progress FILE DONE TOTAL" lines, then the model's folder.

#include <iostream>
#include <string_view>

#include "forerun/error.h"
#include "io/hub.h"

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: hub_probe MODEL [--no-weights]\n";
    return 2;
  }
  const auto print = [](const forerun::DownloadProgress& progress) {
    std::cout << "progress " << progress.file << ' ' << progress.done << ' ' << progress.total << '\n'
              << std::flush;
  };
  try {
    const bool weights = argc < 3 || std::string_view(argv[2]) != "--no-weights";
    std::cout << forerun::resolve_model(argv[1], {.weights = weights, .on_progress = print}).string() << '\n';
  } catch (const forerun::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
