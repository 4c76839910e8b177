#include <gif_lib.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "image/codec.h"

namespace forerun {
namespace {

// The rows of a frame, in the order of the file.
std::vector<int> gif_row_order(int height, bool interlaced) {
  std::vector<int> rows;
  const auto add_pass = [&](int first, int step) {
    for (int y = first; y < height; y += step) rows.push_back(y);
  };
  add_pass(0, interlaced ? 8 : 1);
  if (interlaced) {
    for (const int step : {8, 4, 2}) add_pass(step / 2, step);
  }
  return rows;
}

class GifReader {
 public:
  // Reads up to the first frame's pixels.
  explicit GifReader(std::string_view bytes) : rest_(bytes) {
    int error = 0;
    gif_.reset(DGifOpen(this, on_read, &error));
    if (!gif_) fail_with(error);
    while (next_record() == EXTENSION_RECORD_TYPE) read_extension();
    check(DGifGetImageDesc(gif_.get()));
    if (gif_->Image.Width == 0 || gif_->Image.Height == 0) fail_damaged("GIF", "its first frame is empty");
  }
  GifReader(const GifReader&) = delete;
  GifReader& operator=(const GifReader&) = delete;

  // The canvas grows to hold a frame that crosses its edge.
  PictureSize size() const {
    const GifImageDesc& frame = gif_->Image;
    return {std::max(gif_->SHeight, frame.Top + frame.Height),
            std::max(gif_->SWidth, frame.Left + frame.Width)};
  }

  Picture decode() {
    const GifImageDesc& frame = gif_->Image;
    std::vector<std::uint8_t> indexes;
    indexes.reserve(PictureSize{frame.Height, frame.Width}.pixels());
    for (int y = 0; y < frame.Height; ++y)
      check(DGifGetLine(gif_.get(), extend(indexes, frame.Width), frame.Width));

    const std::array colors = palette();
    Picture picture{size(), std::vector<std::uint8_t>(3 * size().pixels())};
    // Around the frame, Pillow shows the transparent color or the first one, and not the file's background.
    const GifColorType around = colors[std::max(transparent_, 0)];
    for (std::size_t i = 0; i < picture.rgb.size(); i += 3) std::memcpy(&picture.rgb[i], &around, 3);
    const std::uint8_t* index = indexes.data();
    for (const std::ptrdiff_t y : gif_row_order(frame.Height, frame.Interlace)) {
      std::uint8_t* out = picture.rgb.data() + 3 * ((frame.Top + y) * picture.size.width + frame.Left);
      for (int x = 0; x < frame.Width; ++x) std::memcpy(out + 3 * x, &colors[*index++], 3);
    }
    return picture;
  }

 private:
  struct Close {
    void operator()(GifFileType* gif) const { DGifCloseFile(gif, nullptr); }
  };

  static int on_read(GifFileType* gif, GifByteType* out, int wanted) {
    GifReader& reader = *static_cast<GifReader*>(gif->UserData);
    const std::size_t count = reader.rest_.copy(reinterpret_cast<char*>(out), wanted);
    reader.rest_.remove_prefix(count);
    reader.cut_short_ |= std::cmp_less(count, wanted);
    return static_cast<int>(count);
  }

  [[noreturn]] void fail_with(int error) const {
    if (cut_short_) fail_cut_short("GIF");
    const char* message = GifErrorString(error);
    fail_damaged("GIF", message != nullptr ? message : "its data is invalid");
  }

  void check(int status) const {
    if (status == GIF_ERROR) fail_with(gif_->Error);
  }

  // Skips stray bytes before the record, which giflib would refuse.
  GifRecordType next_record() {
    rest_.remove_prefix(std::min(rest_.find_first_of("!,;"), rest_.size()));
    GifRecordType type = UNDEFINED_RECORD_TYPE;
    check(DGifGetRecordType(gif_.get(), &type));
    if (type == TERMINATE_RECORD_TYPE) fail_damaged("GIF", "it has no frame");
    return type;
  }

  void read_extension() {
    int code = 0;
    GifByteType* block = nullptr;  // its length, then its bytes
    check(DGifGetExtension(gif_.get(), &code, &block));
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr && block[0] >= 4 && (block[1] & 1) != 0)
      transparent_ = block[4];
    while (block != nullptr) check(DGifGetExtensionNext(gif_.get(), &block));
  }

  // A file without a table of colors is grey, and an index past the table is black.
  std::array<GifColorType, 256> palette() const {
    std::array<GifColorType, 256> colors{};
    if (const ColorMapObject* table =
            gif_->Image.ColorMap != nullptr ? gif_->Image.ColorMap : gif_->SColorMap) {
      std::copy_n(table->Colors, table->ColorCount, colors.begin());
    } else {
      for (int i = 0; i < 256; ++i) std::memset(&colors[i], i, 3);
    }
    if (transparent_ != NO_TRANSPARENT_COLOR) colors[transparent_] = {255, 255, 255};
    return colors;
  }

  std::string_view rest_;
  bool cut_short_ = false;
  int transparent_ = NO_TRANSPARENT_COLOR;
  std::unique_ptr<GifFileType, Close> gif_;
};

}  // namespace

PictureHeader read_gif_header(std::string_view bytes) { return {GifReader(bytes).size()}; }

Picture decode_gif(std::string_view bytes) { return GifReader(bytes).decode(); }

}  // namespace forerun
