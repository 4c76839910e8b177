// An input is a picture file. Its length chooses the size and the filter that it is resized with.
#include "harness.h"
#include "image/decode.h"
#include "image/resize.h"

namespace forerun::fuzz {
namespace {

constexpr std::size_t kMaxDecodedPixels = 1 << 16;  // more would only slow the search

void run(std::string_view input) {
  PictureSize size;
  if (!accepts([&] { size = read_picture_size(input); })) {
    FORERUN_CHECK(!accepts([&] { decode_picture(input); }));
    return;
  }
  FORERUN_CHECK(size.height > 0 && size.width > 0 && size.pixels() <= kMaxPicturePixels);
  Picture picture;
  if (size.pixels() > kMaxDecodedPixels || !accepts([&] { picture = decode_picture(input); })) return;
  FORERUN_CHECK(picture.size == size && picture.rgb.size() == 3 * size.pixels());

  const int length = static_cast<int>(input.size());
  const PictureSize small{1 + length % 19, 1 + length % 23};
  const Picture resized = resize(picture, small, static_cast<Filter>(1 + length % 3));
  FORERUN_CHECK(resized.size == small && resized.rgb.size() == 3 * small.pixels());
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
