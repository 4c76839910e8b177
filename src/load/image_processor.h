#pragma once

#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "models/vision/vision_spec.h"
#include "schedule/image_tiles.h"
#include "text/chat/control_tokens.h"
#include "text/tokenizer.h"

namespace forerun {

using ImageDigest = decltype(TileKey::image);

// An image file, and what its header says.
struct ImageFile {
  std::shared_ptr<const std::string> bytes;
  PictureSize size;
  ImageLayout layout;
  ImageDigest digest{};
};

// Turns image files into placeholders and tiles. Threads may share one.
//
// A request holds only its files, since a tiny file can give 50 MB of tiles. The tiles of recent files are
// cached here, so a file is normally decoded once, while its first request is prepared.
class ImageProcessor {
 public:
  using Tiles = std::shared_future<std::vector<Picture>>;

  // The tokenizer must outlive it. `vocabulary` is the number of tokens that the weights have.
  ImageProcessor(VisionSpec spec, const Tokenizer& tokenizer, int vocabulary);

  const VisionSpec& spec() const { return spec_; }
  Token marker() const { return marker_; }

  // Puts ImageTokens::margin around the prompt's markers.
  void add_margins(PromptText& prompt) const;
  // Appends the tokens that replace an image's marker, and lists its tiles.
  void expand(const ImageFile& image, std::vector<Token>& tokens, std::vector<PromptTile>& tiles) const;
  // Unless the tiles are cached, starts to decode the file: with std::launch::deferred on the thread that
  // first waits for them, or else on a new one. The result throws like decode_picture().
  Tiles tiles_of(const ImageFile& image, std::launch launch) const;
  void forget(const ImageDigest& digest) const;

 private:
  struct Cached {
    ImageDigest digest;
    Tiles tiles;
    std::size_t bytes;
  };

  std::vector<Picture> decode(const ImageFile& image) const;

  VisionSpec spec_;
  const Tokenizer& tokenizer_;
  Token marker_;
  Token line_break_ = -1;
  mutable std::mutex large_picture_mutex_;
  mutable std::mutex cache_mutex_;
  mutable std::list<Cached> cache_;  // most recently used first
};

// Collects the images of one prompt.
class ImageCollector {
 public:
  // `processor` must outlive the request. With `only_counts`, no more than the files' headers are read.
  ImageCollector(const ImageProcessor& processor, std::string salt, int max_length, bool only_counts)
      : processor_(processor), salt_(std::move(salt)), max_length_(max_length), only_counts_(only_counts) {}

  // Throws Error for a bad file, and PromptTooLong, before decoding, if the images are too many or alone
  // overflow the context.
  void add(std::string file);
  // Replaces the one marker that `tokens` has for each image.
  PromptImages expand(std::vector<Token>& tokens) &&;

 private:
  const ImageProcessor& processor_;
  std::string salt_;
  int max_length_;
  bool only_counts_;
  std::vector<ImageFile> images_;
  std::int64_t length_ = 0;  // of all images' tokens
  int damaged_ = 0;
};

}  // namespace forerun
