// image_probe reads requests from its input, one a line: "size FILE", "decode FILE", or "resize FILE HEIGHT
// WIDTH FILTER". It answers each with a line "error MESSAGE", or with a line "picture HEIGHT WIDTH SECONDS
// BYTES" and that many bytes of pixels. SECONDS is the CPU time of the step that the request names.

#include <fmt/core.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <string>

#include "base/stopwatch.h"
#include "forerun/error.h"
#include "image/decode.h"
#include "image/resize.h"

namespace forerun {
namespace {

void answer(const std::string& step, const std::string& path) {
  PictureSize size;
  int filter = 0;
  if (step == "resize") std::cin >> size.height >> size.width >> filter;
  std::string bytes(std::filesystem::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));

  auto start = thread_cpu_time();
  Picture picture = step == "size" ? Picture{read_picture_size(bytes)} : decode_picture(bytes);
  if (step == "resize") {
    start = thread_cpu_time();
    picture = resize(picture, size, static_cast<Filter>(filter));
  }
  const std::chrono::duration<double> time = thread_cpu_time() - start;
  fmt::print("picture {} {} {} {}\n", picture.size.height, picture.size.width, time.count(),
             picture.rgb.size());
  if (!picture.rgb.empty()) std::fwrite(picture.rgb.data(), 1, picture.rgb.size(), stdout);
}

}  // namespace
}  // namespace forerun

int main() {
  for (std::string step, path; std::cin >> step >> std::quoted(path);) {
    try {
      forerun::answer(step, path);
    } catch (const forerun::Error& error) {
      fmt::print("error {}\n", error.what());
    }
    std::fflush(stdout);
  }
}
