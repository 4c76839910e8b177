#include "load/image_processor.h"

#include <algorithm>

#include "base/fail.h"
#include "base/option_error.h"
#include "base/sha256.h"
#include "image/decode.h"

namespace forerun {
namespace {

constexpr std::size_t kCacheBytes = 512 << 20;
constexpr int kMaxDamagedImages = 100;

ImageDigest digest_of(std::string_view salt, std::string_view file) {
  const ImageDigest unsalted = sha256(file);
  return sha256(std::string(unsalted.begin(), unsalted.end()).append(salt));
}

Token require_token(const Tokenizer& tokenizer, const std::string& spelling) {
  const std::optional<Token> token = tokenizer.find(spelling);
  if (!token || tokenizer.encode(spelling, false) != std::vector{*token})
    fail("the tokenizer lacks the added token {}; check that it is this model's", spelling);
  return *token;
}

// Gives the scheduler the tiles of one prompt's images.
class TileSource {
 public:
  TileSource(const ImageProcessor& processor, std::vector<ImageFile> images)
      : processor_(&processor), images_(std::make_shared<const std::vector<ImageFile>>(std::move(images))) {}

  bool operator()(const TileKey& key, bool may_wait, std::vector<std::uint8_t>& pixels) {
    if (!tiles_.valid() || digest_ != key.image) {
      digest_ = key.image;
      tiles_ =
          processor_->tiles_of(*std::ranges::find(*images_, digest_, &ImageFile::digest), std::launch::async);
    }
    if (!may_wait && tiles_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    const ImageProcessor::Tiles tiles = std::move(tiles_);
    const std::vector<std::uint8_t>& rgb = tiles.get()[key.index].rgb;
    pixels.insert(pixels.end(), rgb.begin(), rgb.end());
    return true;
  }

 private:
  const ImageProcessor* processor_;
  std::shared_ptr<const std::vector<ImageFile>> images_;
  // The image that the scheduler waits for. Holding it here keeps the cache from dropping it first.
  ImageDigest digest_{};
  ImageProcessor::Tiles tiles_;
};

}  // namespace

ImageProcessor::ImageProcessor(VisionSpec spec, const Tokenizer& tokenizer, int vocabulary)
    : spec_(std::move(spec)), tokenizer_(tokenizer), marker_(require_token(tokenizer, spec_.tokens.marker)) {
  for (const std::string& spelling : spec_.tokens.others) require_token(tokenizer, spelling);
  if (!spec_.tokens.line_break.empty()) line_break_ = require_token(tokenizer, spec_.tokens.line_break);
  // Gemma 3's placeholder may lie outside the embedding table. Its row is overwritten, so token 0 will do.
  const Token placeholder = tokenizer.find(spec_.tokens.placeholder).value_or(0);
  spec_.tower.input.placeholder = placeholder < vocabulary ? placeholder : 0;
}

void ImageProcessor::add_margins(PromptText& prompt) const {
  const auto& [marker, placeholder, line_break, others, margin] = spec_.tokens;
  if (margin.empty()) return;
  std::string text;
  std::size_t done = 0;
  auto plain = prompt.plain_offsets.begin();
  const auto copy_up_to = [&](std::size_t end) {
    for (; plain != prompt.plain_offsets.end() && *plain < end; ++plain) *plain += text.size() - done;
    text.append(prompt.text, done, end - done);
    done = end;
  };
  for (std::size_t at = 0; (at = prompt.text.find(marker, at)) != std::string::npos; at += marker.size()) {
    copy_up_to(at);
    if (plain != prompt.plain_offsets.end() && *plain == at) continue;  // a user has typed it
    text += margin;
    copy_up_to(at + marker.size());
    text += margin;
  }
  copy_up_to(prompt.text.size());
  prompt.text = std::move(text);
}

void ImageProcessor::expand(const ImageFile& image, std::vector<Token>& tokens,
                            std::vector<PromptTile>& tiles) const {
  const auto& [sizes, texts] = image.layout;
  for (int index = 0; index < std::ssize(texts); ++index) {
    std::ranges::copy(tokenizer_.encode(texts[index], false), std::back_inserter(tokens));
    if (index == std::ssize(sizes)) return;
    const int unit = spec_.tower.square_edge();
    const PromptTile& tile = tiles.emplace_back(PromptTile{.position = static_cast<int>(tokens.size()),
                                                           .lines = sizes[index].height / unit,
                                                           .columns = sizes[index].width / unit,
                                                           .has_line_breaks = line_break_ >= 0,
                                                           .key = {image.digest, index}});
    for (int position = tile.position; position < tile.end(); ++position)
      tokens.push_back(tile.row_at(position) >= 0 ? spec_.tower.input.placeholder : line_break_);
  }
}

// Only one large picture is decoded at a time, since it takes up to 768 MiB.
std::vector<Picture> ImageProcessor::decode(const ImageFile& image) const {
  std::unique_lock alone(large_picture_mutex_, std::defer_lock);
  if (image.size.pixels() > kPixelsOfAnyFile) alone.lock();
  const Picture picture = decode_picture(*image.bytes);
  if (spec_.cut) return spec_.cut(picture);
  std::vector<Picture> tiles;
  tiles.push_back(resize(picture, image.layout.tiles[0], spec_.filter));
  return tiles;
}

ImageProcessor::Tiles ImageProcessor::tiles_of(const ImageFile& image, std::launch launch) const {
  std::list<Cached> dropped;  // destroyed after the lock, since that may wait for a thread
  const std::scoped_lock lock(cache_mutex_);
  if (const auto found = std::ranges::find(cache_, image.digest, &Cached::digest); found != cache_.end()) {
    cache_.splice(cache_.begin(), cache_, found);
    return found->tiles;
  }
  std::size_t bytes = 0;
  for (const PictureSize tile : image.layout.tiles) bytes += 3 * tile.pixels();
  // The cache keeps the task, so the task moves the file's bytes out of itself when it runs.
  auto task = [this, own = image]() mutable { return decode(ImageFile(std::move(own))); };
  cache_.push_front({image.digest, std::async(launch, std::move(task)), bytes});
  auto end = std::next(cache_.begin());
  for (; end != cache_.end() && (bytes += end->bytes) <= kCacheBytes;) ++end;
  dropped.splice(dropped.end(), cache_, end, cache_.end());
  return cache_.front().tiles;
}

void ImageProcessor::forget(const ImageDigest& digest) const {
  const std::scoped_lock lock(cache_mutex_);
  cache_.remove_if([&](const Cached& entry) { return entry.digest == digest; });
}

void ImageCollector::add(std::string file) {
  ImageFile image{.size = read_picture_size(file)};
  image.layout = processor_.spec().lay_out(image.size);
  std::vector<Token> tokens;
  std::vector<PromptTile> tiles;
  processor_.expand(image, tokens, tiles);
  if (length_ + std::ssize(tokens) > max_length_) {
    throw OptionError<PromptTooLong>(option_text(
        "the prompt is too long: {} of its images take {} tokens, and the context holds {}; send fewer "
        "images, or lower --image-max-tokens",
        images_.size() + 1, length_ + std::ssize(tokens), max_length_));
  }
  if (images_.size() == kMaxImages)
    throw PromptTooLong(fmt::format("the prompt has over {} images; send fewer", kMaxImages));
  if (!only_counts_) {
    image.digest = digest_of(salt_, file);
    image.bytes = std::make_shared<const std::string>(std::move(file));
    try {
      processor_.tiles_of(image, std::launch::deferred).get();
    } catch (...) {
      processor_.forget(image.digest);
      // Damaged files cost decoding but take no tokens, so they need their own limit.
      if (++damaged_ <= kMaxDamagedImages) throw;
      throw PromptTooLong(
          fmt::format("the prompt has over {} damaged images; remove them", kMaxDamagedImages));
    }
  }
  length_ += std::ssize(tokens);
  images_.push_back(std::move(image));
}

PromptImages ImageCollector::expand(std::vector<Token>& tokens) && {
  if (const auto marks = std::ranges::count(tokens, processor_.marker()); marks != std::ssize(images_)) {
    fail("the prompt has {} {} tokens for {} images; the prompt or the chat template must write one for each",
         marks, processor_.spec().tokens.marker, images_.size());
  }
  PromptImages result;
  std::vector<Token> expanded;
  for (auto image = images_.begin(); const Token token : tokens) {
    if (token == processor_.marker()) {
      processor_.expand(*image++, expanded, result.tiles);
    } else {
      expanded.push_back(token);
    }
  }
  tokens = std::move(expanded);
  result.append_pixels = TileSource(processor_, std::move(images_));
  return result;
}

}  // namespace forerun
