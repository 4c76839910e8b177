#include <webp/decode.h>
#include <webp/demux.h>

#include <algorithm>
#include <memory>

#include "image/codec.h"
#include "image/orientation.h"

namespace forerun {
namespace {

// A still picture counts as an animation of one frame. The iterators of libwebp own nothing.
class WebpReader {
 public:
  explicit WebpReader(std::string_view bytes)
      : file_{reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()} {
    // The RIFF header counts the bytes after its first eight.
    if (read_unsigned(bytes.substr(4, 4), /*big_endian=*/false) > bytes.size() - 8) fail_cut_short("WebP");
    chunks_.reset(WebPDemux(&file_));
    if (!chunks_ || WebPGetFeatures(file_.bytes, file_.size, &features_) != VP8_STATUS_OK ||
        WebPDemuxGetFrame(chunks_.get(), 1, &frame_) == 0) {
      fail_damaged("WebP", "its headers are invalid");
    }
    canvas_ = {static_cast<int>(WebPDemuxGetI(chunks_.get(), WEBP_FF_CANVAS_HEIGHT)),
               static_cast<int>(WebPDemuxGetI(chunks_.get(), WEBP_FF_CANVAS_WIDTH))};
  }

  PictureHeader header() const { return {canvas_, read_orientation(chunk("EXIF"), chunk("XMP "))}; }

  // WebPDemux() has checked that the frame lies within the canvas.
  Picture decode() const {
    const bool has_alpha = features_.has_alpha != 0;
    const int stride = (has_alpha ? 4 : 3) * frame_.width;
    const std::size_t frame_bytes = static_cast<std::size_t>(stride) * frame_.height;
    const auto pixels = std::make_unique_for_overwrite<std::uint8_t[]>(frame_bytes);
    const auto decode_into = has_alpha ? WebPDecodeRGBAInto : WebPDecodeRGBInto;
    if (decode_into(frame_.fragment.bytes, frame_.fragment.size, pixels.get(), frame_bytes, stride) ==
        nullptr)
      fail_damaged("WebP", "its pixel data is invalid");

    // The canvas starts as transparent black.
    Picture picture{canvas_, std::vector<std::uint8_t>(3 * canvas_.pixels(), has_alpha ? 255 : 0)};
    for (std::ptrdiff_t y = 0; y < frame_.height; ++y) {
      const std::uint8_t* in = pixels.get() + y * stride;
      std::uint8_t* out = picture.rgb.data() + 3 * ((frame_.y_offset + y) * canvas_.width + frame_.x_offset);
      if (has_alpha) {
        composite_on_white(in, frame_.width, out);
      } else {
        std::copy_n(in, stride, out);
      }
    }
    return picture;
  }

 private:
  std::string_view chunk(const char* type) const {
    WebPChunkIterator found;
    if (WebPDemuxGetChunk(chunks_.get(), type, 1, &found) == 0) return {};
    return {reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size};
  }

  WebPData file_;
  std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> chunks_{nullptr, WebPDemuxDelete};
  WebPBitstreamFeatures features_{};
  WebPIterator frame_{};
  PictureSize canvas_;
};

}  // namespace

PictureHeader read_webp_header(std::string_view bytes) { return WebpReader(bytes).header(); }

Picture decode_webp(std::string_view bytes) { return WebpReader(bytes).decode(); }

}  // namespace forerun
