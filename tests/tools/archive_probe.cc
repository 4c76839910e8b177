// archive_probe FOLDER... opens each folder's weights as a drafter's, and prints "tensor NAME DTYPE [SHAPE]
// HEX" lines or one line "error MESSAGE".

#include <fmt/ranges.h>

#include <vector>

#include "forerun/error.h"
#include "io/safetensors.h"

int main(int argc, char** argv) {
  for (const char* folder : std::span(argv, argc).subspan(1)) {
    try {
      const forerun::Checkpoint checkpoint(folder, /*or_torch_archive=*/true);
      for (const std::string& name : checkpoint.names()) {
        const forerun::StoredTensor& tensor = *checkpoint.find(name);
        std::vector<unsigned char> data(tensor.bytes);
        const std::span out = std::as_writable_bytes(std::span(data));
        const std::size_t half = out.size() / 2;
        checkpoint.read(tensor, 0, out.first(half));
        checkpoint.read(tensor, half, out.subspan(half));
        fmt::print("tensor {} {} {} {:02x}\n", name, tensor.dtype, tensor.shape, fmt::join(data, ""));
      }
    } catch (const forerun::Error& error) {
      fmt::print("error {}\n", error.what());
    }
  }
}
