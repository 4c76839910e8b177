#include <algorithm>
#include <csetjmp>
#include <cstdio>

// jpeglib.h needs <cstdio> before it.
#include <jpeglib.h>

// The numbers of the messages depend on the settings that jpeglib.h includes.
#include <jerror.h>

#include "image/codec.h"
#include "image/decode.h"
#include "image/orientation.h"

namespace forerun {
namespace {

// Adobe stores the inks inverted, and Pillow assumes that every file does.
void inverted_cmyk_to_rgb(const std::uint8_t* cmyk, int pixels, std::uint8_t* rgb) {
  for (int i = 0; i < pixels; ++i, cmyk += 4, rgb += 3)
    for (int c = 0; c < 3; ++c) rgb[c] = (cmyk[c] * cmyk[3] + 127) / 255;
}

class JpegReader {
 public:
  JpegReader() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = [](j_common_ptr info) { of(info).stop_at_message(); };
    errors_.emit_message = [](j_common_ptr info, int) { of(info).judge_warning(); };
    progress_.progress_monitor = [](j_common_ptr info) {
      if (of(info).info_.input_scan_number > kMaxJpegScans) of(info).stop(Fault::kTooManyScans);
    };
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&info_); }

  PictureHeader read_header(std::string_view bytes) {
    guarded([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
      jpeg_set_marker_processor(&info_, JPEG_APP0 + 1, [](j_decompress_ptr info) -> boolean {
        of(info).read_metadata();
        return TRUE;
      });
      jpeg_read_header(&info_, TRUE);
    });
    return {{static_cast<int>(info_.image_height), static_cast<int>(info_.image_width)},
            read_orientation(exif_, xmp_)};
  }

  // Stops after the last row, so anything may follow: garbage, a video, or an MPO file's other pictures.
  Picture decode(std::string_view bytes) {
    Picture picture{read_header(bytes).size};
    const int width = picture.size.width;
    const bool inks = info_.out_color_space == JCS_CMYK;  // libjpeg converts YCCK to CMYK
    if (!inks) info_.out_color_space = JCS_RGB;
    guarded([&] { jpeg_start_decompress(&info_); });
    picture.rgb.reserve(3 * picture.size.pixels());
    std::vector<std::uint8_t> cmyk(inks ? 4 * width : 0);
    for (int y = 0; y < picture.size.height; ++y) {
      std::uint8_t* rgb = extend(picture.rgb, 3 * width);
      JSAMPROW row = inks ? cmyk.data() : rgb;
      guarded([&] { jpeg_read_scanlines(&info_, &row, 1); });
      if (inks) inverted_cmyk_to_rgb(row, width, rgb);
    }
    return picture;
  }

 private:
  enum class Fault { kDamaged, kCutShort, kTooManyScans };

  template <class Info>
  static JpegReader& of(Info* info) {
    return *static_cast<JpegReader*>(info->client_data);
  }

  // Runs calls of libjpeg, and turns a stop() into an exception. The jump leaves `calls` and the callbacks,
  // so they must own nothing that has a destructor.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(jump_) == 0) return calls();
    if (fault_ == Fault::kCutShort) fail_cut_short("JPEG");
    if (fault_ == Fault::kTooManyScans)
      fail("the JPEG has more than {} scans; save it again as a baseline JPEG", kMaxJpegScans);
    fail_damaged("JPEG", message_);
  }

  [[noreturn]] void stop(Fault fault) {
    fault_ = fault;
    std::longjmp(jump_, 1);
  }

  [[noreturn]] void stop_at_message() {
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info_), message_);
    stop(Fault::kDamaged);
  }

  // Most warnings are harmless. After these, libjpeg would make up the rest of a picture of any size.
  void judge_warning() {
    const int code = errors_.msg_code;
    const bool in_last_row = info_.input_iMCU_row + 1 >= info_.total_iMCU_rows;
    if (code == JWRN_JPEG_EOF || (code == JWRN_HIT_MARKER && !in_last_row)) stop(Fault::kCutShort);
    const bool lacks_dc_scan = code == JWRN_BOGUS_PROGRESSION && info_.Ss > 0 && errors_.msg_parm.i[1] == 0;
    if (lacks_dc_scan) stop_at_message();
  }

  // Reads an APP1 segment in place. jpeg_save_markers() takes time quadratic in the number of segments.
  void read_metadata() {
    constexpr std::string_view kExif("Exif\0\0", 6), kXmp("http://ns.adobe.com/xap/1.0/\0", 29);
    jpeg_source_mgr& source = *info_.src;
    const std::string_view rest(reinterpret_cast<const char*>(source.next_input_byte),
                                source.bytes_in_buffer);
    const std::size_t length = std::max(read_unsigned(rest.substr(0, 2)), 2U);  // it counts its own two bytes
    if (length > rest.size()) stop(Fault::kCutShort);
    const std::string_view segment = rest.substr(2, length - 2);
    if (segment.starts_with(kExif) && exif_.empty()) exif_ = segment;
    if (segment.starts_with(kXmp)) xmp_ = segment;
    source.next_input_byte += length;
    source.bytes_in_buffer -= length;
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_{};
  Fault fault_ = Fault::kDamaged;
  char message_[JMSG_LENGTH_MAX]{};
  std::string_view exif_, xmp_;
};

}  // namespace

PictureHeader read_jpeg_header(std::string_view bytes) { return JpegReader().read_header(bytes); }

Picture decode_jpeg(std::string_view bytes) { return JpegReader().decode(bytes); }

}  // namespace forerun
