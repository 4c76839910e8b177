#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "load/vision_spec.h"
#include "schedule/image_tiles.h"
#include "text/tokenizer.h"

namespace forerun {

using ImageDigest = decltype(TileKey::image);

// Turns image files into placeholders and tiles. Threads may share one.
//
// A request holds only its files, since a tiny file can give 13 MB of tiles. The tiles of recent files are
// cached here, so a file is normally decoded once, while its first request is prepared.
class ImageProcessor {
 public:
  using Tiles = std::shared_ptr<const std::vector<std::uint8_t>>;

  // The tokenizer must outlive it.
  ImageProcessor(VisionSpec spec, const Tokenizer& tokenizer);

  const VisionSpec& spec() const { return spec_; }
  // The tokens that replace a picture's one placeholder.
  std::vector<Token> tokens_of(PictureSize size) const;
  // Throws like decode_picture().
  Tiles tiles_of(const ImageDigest& digest, std::string_view file) const;
  // Like tiles_of(), for the threads that prepare requests. They decode one large picture at a time, since it
  // takes up to 768 MiB.
  void cache_tiles(const ImageDigest& digest, std::string_view file) const;

 private:
  Tiles find(const ImageDigest& digest) const;  // the caller holds cache_mutex_

  VisionSpec spec_;
  const Tokenizer& tokenizer_;
  mutable std::mutex large_picture_mutex_;
  mutable std::mutex cache_mutex_;
  mutable std::list<std::pair<ImageDigest, Tiles>> cache_;  // most recently used first
  mutable std::size_t cached_bytes_ = 0;
};

// Collects the images of one prompt.
class ImageCollector {
 public:
  // `processor` must outlive the request. With `only_counts`, no more than the files' headers are read.
  ImageCollector(const ImageProcessor& processor, std::string salt, int max_length, bool only_counts)
      : processor_(processor), salt_(std::move(salt)), max_length_(max_length), only_counts_(only_counts) {}

  // Throws Error for a bad file, and PromptTooLong, before decoding, if the images alone overflow the
  // context.
  void add(std::string file);
  // Replaces the one placeholder that `tokens` has for each image.
  PromptImages expand(std::vector<Token>& tokens) &&;

 private:
  const ImageProcessor& processor_;
  std::string salt_;
  int max_length_;
  bool only_counts_;
  std::vector<std::pair<ImageDigest, std::vector<Token>>> images_;
  std::map<ImageDigest, std::string> files_;
  std::int64_t length_ = 0;  // of all images' tokens
  int decoded_ = 0;
};

}  // namespace forerun
