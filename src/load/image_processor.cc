#include "load/image_processor.h"

#include <openssl/sha.h>

#include <algorithm>

#include "base/fail.h"
#include "image/decode.h"

namespace forerun {
namespace {

constexpr std::size_t kCacheBytes = 512 << 20;
constexpr int kMaxDamagedImages = 100;
constexpr const char* kPlaceholder = "<image>";
constexpr const char* kFence = "<fake_token_around_image>";

ImageDigest digest_of(std::string_view salt, std::string_view file) {
  ImageDigest digest;
  SHA256(reinterpret_cast<const unsigned char*>(file.data()), file.size(), digest.data());
  const std::string salted = std::string(digest.begin(), digest.end()).append(salt);
  SHA256(reinterpret_cast<const unsigned char*>(salted.data()), salted.size(), digest.data());
  return digest;
}

}  // namespace

ImageProcessor::ImageProcessor(VisionSpec spec, const Tokenizer& tokenizer)
    : spec_(std::move(spec)), tokenizer_(tokenizer) {
  if (tokenizer.find(kPlaceholder) != spec_.placeholder || !tokenizer.is_special(spec_.placeholder) ||
      !tokenizer.find(kFence)) {
    fail(
        "images need the special tokens {}, with the id {}, and {}; check that the tokenizer is this "
        "model's, or "
        "use --language-model-only",
        kPlaceholder, spec_.placeholder, kFence);
  }
}

std::vector<Token> ImageProcessor::tokens_of(PictureSize size) const {
  std::string rows;
  for (int i = 0; i < spec_.tower.rows(); ++i) rows += kPlaceholder;
  const PictureSize grid = spec_.tiling.grid_of(size);
  std::string text;
  for (int row = 1; row <= grid.height; ++row) {
    for (int col = 1; col <= grid.width; ++col)
      text += fmt::format("{}<row_{}_col_{}>{}", kFence, row, col, rows);
    text += row < grid.height ? "\n" : "\n\n";
  }
  return tokenizer_.encode(text + fmt::format("{0}<global-img>{1}{0}", kFence, rows), false);
}

ImageProcessor::Tiles ImageProcessor::find(const ImageDigest& digest) const {
  const auto found = std::ranges::find(cache_, digest, &decltype(cache_)::value_type::first);
  if (found == cache_.end()) return nullptr;
  cache_.splice(cache_.begin(), cache_, found);
  return found->second;
}

void ImageProcessor::cache_tiles(const ImageDigest& digest, std::string_view file) const {
  if (const std::scoped_lock lock(cache_mutex_); find(digest)) return;
  std::unique_lock alone(large_picture_mutex_, std::defer_lock);
  if (read_picture_size(file).pixels() > kPixelsOfAnyFile) alone.lock();
  tiles_of(digest, file);
}

ImageProcessor::Tiles ImageProcessor::tiles_of(const ImageDigest& digest, std::string_view file) const {
  std::unique_lock lock(cache_mutex_);
  if (Tiles known = find(digest)) return known;
  lock.unlock();
  Tiles tiles = std::make_shared<const std::vector<std::uint8_t>>(spec_.tiling.cut(decode_picture(file)));
  lock.lock();
  if (find(digest)) return tiles;  // another thread has decoded it meanwhile
  cache_.emplace_front(digest, tiles);
  for (cached_bytes_ += tiles->size(); cached_bytes_ > kCacheBytes; cache_.pop_back())
    cached_bytes_ -= cache_.back().second->size();
  return tiles;
}

void ImageCollector::add(std::string file) {
  std::vector<Token> tokens = processor_.tokens_of(read_picture_size(file));
  if (length_ + std::ssize(tokens) > max_length_) {
    throw PromptTooLong(
        fmt::format("the prompt is too long: {} of its images take {} tokens, and the context holds {}; send "
                    "fewer images",
                    images_.size() + 1, length_ + std::ssize(tokens), max_length_));
  }
  const ImageDigest digest = digest_of(salt_, file);
  // Damaged files cost decoding but take no tokens, so they need their own limit.
  if (++decoded_ - std::ssize(images_) > kMaxDamagedImages + 1)
    throw PromptTooLong(fmt::format("the prompt has over {} damaged images; remove them", kMaxDamagedImages));
  if (!only_counts_) processor_.cache_tiles(digest, file);
  length_ += std::ssize(tokens);
  images_.emplace_back(digest, std::move(tokens));
  files_.emplace(digest, std::move(file));
}

PromptImages ImageCollector::expand(std::vector<Token>& tokens) && {
  const VisionSpec& spec = processor_.spec();
  if (const auto marks = std::ranges::count(tokens, spec.placeholder); marks != std::ssize(images_)) {
    fail(
        "the prompt has {} {} tokens for {} images; the prompt, or the chat template, must write one for "
        "each",
        marks, kPlaceholder, images_.size());
  }
  PromptImages result;
  std::vector<Token> expanded;
  auto image = images_.begin();
  for (const Token token : tokens) {
    if (token != spec.placeholder) {
      expanded.push_back(token);
      continue;
    }
    const auto& [digest, own] = *image++;
    int seen = 0;
    for (const Token part : own) {
      const int rows = spec.tower.rows();
      if (part == spec.placeholder && seen++ % rows == 0)
        result.tiles.push_back({static_cast<int>(expanded.size()), rows, {digest, (seen - 1) / rows}});
      expanded.push_back(part);
    }
  }
  tokens = std::move(expanded);
  result.append_pixels = [&processor = processor_,
                          files = std::make_shared<const decltype(files_)>(std::move(files_))](
                             const TileKey& key, std::vector<std::uint8_t>& pixels) {
    const std::size_t bytes = processor.spec().tower.tile_bytes();
    const ImageProcessor::Tiles tiles = processor.tiles_of(key.image, files->at(key.image));
    const auto tile = std::span(*tiles).subspan(key.index * bytes, bytes);
    pixels.insert(pixels.end(), tile.begin(), tile.end());
  };
  return result;
}

}  // namespace forerun
