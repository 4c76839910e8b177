#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <new>
#include <optional>

#include "image/codec.h"
#include "image/decode.h"

namespace forerun {
namespace {

// An interlaced PNG holds seven smaller pictures, of which some may be empty.
PictureSize adam7_pass_size(PictureSize size, int pass) {
  const PictureSize part{PNG_PASS_ROWS(size.height, pass), PNG_PASS_COLS(size.width, pass)};
  return part.pixels() == 0 ? PictureSize{} : part;
}

Picture interleave_adam7(PictureSize size, const std::uint8_t* passes) {
  Picture picture{size, std::vector<std::uint8_t>(3 * size.pixels())};
  for (int pass = 0; pass < PNG_INTERLACE_ADAM7_PASSES; ++pass) {
    const PictureSize part = adam7_pass_size(size, pass);
    for (std::size_t y = 0; y < static_cast<std::size_t>(part.height); ++y) {
      std::uint8_t* row = picture.rgb.data() + 3 * PNG_ROW_FROM_PASS_ROW(y, pass) * size.width;
      for (int x = 0; x < part.width; ++x, passes += 3)
        std::memcpy(row + 3 * PNG_COL_FROM_PASS_COL(x, pass), passes, 3);
    }
  }
  return picture;
}

class PngReader {
 public:
  explicit PngReader(std::string_view bytes) : rest_(bytes) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Picture decode() {
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, [](png_structp, png_const_charp) {});
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) throw std::bad_alloc();
    guarded([&] {
      png_set_read_fn(png_, this, on_read);
      png_set_user_limits(png_, kMaxPictureEdge, kMaxPictureEdge);
      png_set_crc_action(png_, PNG_CRC_QUIET_USE,
                         PNG_CRC_QUIET_USE);  // Pillow does not check the pixels' CRC
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);  // all optional ones but tRNS
      png_read_info(png_, info_);
      ask_for_rgb_or_rgba();
    });
    const PictureSize size{static_cast<int>(png_get_image_height(png_, info_)),
                           static_cast<int>(png_get_image_width(png_, info_))};
    std::vector<std::uint8_t> rgb;
    rgb.reserve(3 * size.pixels());
    if (png_get_interlace_type(png_, info_) == PNG_INTERLACE_NONE) {
      append_rows(size, rgb);
      return {size, std::move(rgb)};
    }
    for (int pass = 0; pass < PNG_INTERLACE_ADAM7_PASSES; ++pass)
      append_rows(adam7_pass_size(size, pass), rgb);
    return interleave_adam7(size, rgb.data());
  }

 private:
  using Color = std::array<std::uint8_t, 3>;

  [[noreturn]] static void on_error(png_structp png, png_const_charp message) {
    PngReader& reader = *static_cast<PngReader*>(png_get_error_ptr(png));
    std::snprintf(reader.message_, sizeof reader.message_, "%s", message);
    png_longjmp(png, 1);
  }

  static void on_read(png_structp png, png_bytep out, std::size_t count) {
    PngReader& reader = *static_cast<PngReader*>(png_get_io_ptr(png));
    reader.cut_short_ = count > reader.rest_.size();
    if (reader.cut_short_) png_longjmp(png, 1);
    reader.rest_.remove_prefix(reader.rest_.copy(reinterpret_cast<char*>(out), count));
  }

  // Runs calls of libpng, and turns its errors into exceptions. The jump leaves `calls` and the callbacks, so
  // they must own nothing that has a destructor.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(png_jmpbuf(png_)) == 0) return calls();
    if (cut_short_) fail_cut_short("PNG");
    fail_damaged("PNG", message_);
  }

  void ask_for_rgb_or_rgba() {
    const int type = png_get_color_type(png_, info_), depth = png_get_bit_depth(png_, info_);
    png_color_16p key = nullptr;
    if (type == PNG_COLOR_TYPE_PALETTE || (type == PNG_COLOR_TYPE_GRAY && depth == 16)) {
      png_set_expand(png_);  // turns tRNS into alpha
    } else if (png_get_tRNS(png_, info_, nullptr, nullptr, &key) != 0) {
      // Pillow compares the low bytes of tRNS with the 8-bit pixels, even if the file has 2, 4 or 16 bits.
      const auto low = [&](int value) {
        return static_cast<std::uint8_t>(depth == 1 && value != 0 ? 255 : value);
      };
      transparent_ = type == PNG_COLOR_TYPE_GRAY ? Color{low(key->gray), low(key->gray), low(key->gray)}
                                                 : Color{low(key->red), low(key->green), low(key->blue)};
    }
    png_set_strip_16(png_);
    if ((type & PNG_COLOR_MASK_COLOR) == 0) png_set_gray_to_rgb(png_);
    png_read_update_info(png_, info_);
  }

  void append_rows(PictureSize size, std::vector<std::uint8_t>& rgb) {
    std::vector<std::uint8_t> row(png_get_rowbytes(png_, info_));
    const bool has_alpha = png_get_channels(png_, info_) == 4;
    for (int y = 0; y < size.height; ++y) {
      guarded([&] { png_read_row(png_, row.data(), nullptr); });
      std::uint8_t* out = extend(rgb, 3 * size.width);
      if (has_alpha) {
        composite_on_white(row.data(), size.width, out);
      } else {
        std::memcpy(out, row.data(), 3 * size.width);
      }
      if (!transparent_) continue;
      for (int x = 0; x < size.width; ++x, out += 3)
        if (std::memcmp(out, transparent_->data(), 3) == 0) std::memset(out, 255, 3);
    }
  }

  std::string_view rest_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::optional<Color> transparent_;
  bool cut_short_ = false;
  char message_[200]{};
};

}  // namespace

// libpng skips an APNG's own chunks, which leaves the first frame.
Picture decode_png(std::string_view bytes) { return PngReader(bytes).decode(); }

}  // namespace forerun
