// How the scheduler gives out the rows of image features, against a simulated device.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "schedule/scheduler.h"

namespace forerun {
namespace {

constexpr int kLargestTile = 48;
constexpr Token kPlaceholderToken = 7;

// Runs prompts with images, and checks that each placeholder gets its own row of its own picture.
class ImageRounds {
 public:
  ImageRounds(int cached_rows, bool is_bidirectional, int idle_blocks, int slice_rows = kLargestTile)
      : limits_{.max_batch = 4,
                .max_length = 400,
                .prefill_chunk = 13,
                .blocks = 40,
                .idle_blocks = idle_blocks,
                .chunk_hints = CostHints{},
                .images = {kLargestTile, cached_rows, is_bidirectional, slice_rows}},
        scheduler_(limits_),
        features_(cached_rows) {}

  // A picture's number gives its shape. Its pixels are ready after `delay` attempts.
  void add(const std::vector<int>& pictures, int delay = 0) {
    TokenizedRequest request{.tokens = {1, 2}};
    for (const int number : pictures) {
      const PromptTile tile{static_cast<int>(request.tokens.size()),
                            1 + number % 6,
                            8 - number % 5,
                            number % 2 == 0,
                            {{static_cast<std::uint8_t>(number)}, 0}};
      request.images.tiles.push_back(tile);
      request.tokens.resize(tile.end(), kPlaceholderToken);
      request.tokens.push_back(3);
    }
    request.prompt_length = static_cast<int>(request.tokens.size());
    request.max_length = request.prompt_length + 30;
    request.images.append_pixels = [delay](const TileKey& key, bool may_wait, auto& pixels) mutable {
      if (!may_wait && delay-- > 0) return false;
      pixels.push_back(key.image[0]);
      return true;
    };
    scheduler_.add(static_cast<RequestId>(requests_.size()), request);
    requests_.push_back(std::move(request));
  }

  void step() {
    const StepPlan plan = scheduler_.plan();
    ASSERT_TRUE(!plan.seqs.empty() || plan.images.slice.count > 0);
    ASSERT_LE(plan.max_rows, limits_.max_prefill_rows() + limits_.max_batch);
    for (const Admission& admission : plan.admissions) cached_[admission.slot] = admission.cached;
    encode(plan.images);
    for (int i = 0; i < std::ssize(plan.seqs); ++i) {
      const SequencePlan seq = plan.seqs[i];
      const TokenizedRequest& request = requests_.at(scheduler_.request_of(plan, i).value_or(-1));
      const int first = cached_[seq.slot];
      const int end = cached_[seq.slot] += std::max(seq.prefill_rows, 1);
      for (int position = first; position < end; ++position)
        check(plan.images, request, seq.slot, position, end);
      int& length = lengths_.try_emplace(&request - requests_.data(), request.prompt_length).first->second;
      const int count = end == length ? 1 : 0;
      length += count;
      scheduler_.consume(
          plan, i,
          {.count = count, .finish = length == request.max_length ? Finish::kLength : Finish::kNone});
    }
  }

  void finish() {
    while (scheduler_.unfinished() > 0 && !testing::Test::HasFailure()) step();
  }
  void cancel(RequestId id) { scheduler_.cancel(id); }
  int unfinished() const { return scheduler_.unfinished(); }
  int preemptions() const { return scheduler_.preemptions(); }

  int encoded = 0;

 private:
  using Feature = std::pair<int, int>;  // a picture's number, and a row of it

  // A sliced tile's rows are garbage until its last slice has run.
  void encode(const ImagePlan& plan) {
    auto target = plan.targets.begin();
    for (std::size_t i = 0; i < plan.tiles.size(); ++i, ++encoded) {
      unwritten_.clear();
      for (int row = 0; row < plan.tiles[i].rows(); ++row, ++target) {
        unwritten_[*target] = {plan.pixels[i], row};
        features_[*target] =
            plan.slice.count > 0 && i + 1 == plan.tiles.size() ? Feature() : unwritten_[*target];
      }
    }
    if (plan.slice.count == 0) return;
    EXPECT_EQ(plan.slice.index, plan.tiles.empty() ? last_slice_ + 1 : 0);
    last_slice_ = plan.slice.index;
    if (!plan.slice.is_last()) return;
    for (const auto& [row, feature] : unwritten_) features_[row] = feature;
  }

  void check(const ImagePlan& plan, const TokenizedRequest& request, int slot, int position,
             int chunk_end) const {
    std::optional<Feature> found;
    for (const ImageRun& run : plan.runs) {
      if (run.slot != slot || position < run.position || position >= run.position + run.count) continue;
      if (const int source = plan.sources[run.first_source + position - run.position]; source >= 0)
        found = features_[source];
    }
    std::optional<Feature> expected;
    for (const PromptTile& tile : request.images.tiles) {
      if (position < tile.position || position >= tile.end()) continue;
      if (tile.row_at(position) >= 0) expected = {tile.key.image[0], tile.row_at(position)};
      EXPECT_TRUE(!limits_.images.is_bidirectional || tile.end() <= chunk_end);
    }
    EXPECT_EQ(found, expected) << position;
  }

  Limits limits_;
  Scheduler scheduler_;
  std::vector<Feature> features_;
  std::map<int, Feature> unwritten_;  // by row of features_
  int last_slice_ = 0;
  std::vector<TokenizedRequest> requests_;
  std::map<int, int> cached_;              // by slot
  std::map<std::ptrdiff_t, int> lengths_;  // by request
};

TEST(ImageSchedule, EveryPlaceholderGetsItsRowWhenTheCacheHoldsOnlyOneLargeTile) {
  int preemptions = 0;
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    ImageRounds rounds(kLargestTile, seed % 2 == 0, seed % 4 < 2 ? 0 : 40, seed % 8 < 4 ? kLargestTile : 8);
    for (int request = 0; request < 20; ++request) {
      std::vector<int> pictures(random() % 7);
      for (int& number : pictures) number = static_cast<int>(random() % 12);
      rounds.add(pictures, static_cast<int>(random() % 3));
      for (int i = static_cast<int>(random() % 4); i > 0 && rounds.unfinished() > 0; --i) rounds.step();
    }
    rounds.finish();
    preemptions += rounds.preemptions();
  }
  EXPECT_GT(preemptions, 0);
}

TEST(ImageSchedule, TheTowerReadsAPictureOnceWhateverComesBeforeIt) {
  ImageRounds rounds(200, false, 0);
  for (const std::vector<int>& pictures : {std::vector{5, 4}, {4}, {3, 5, 5}}) rounds.add(pictures);
  rounds.finish();
  EXPECT_EQ(rounds.encoded, 3);
}

TEST(ImageSchedule, TextPassesALargeTileAndACancelEndsIt) {
  ImageRounds rounds(kLargestTile, false, 0, 1);
  rounds.add({5});  // 48 slices
  rounds.step();
  rounds.add({});
  for (int round = 0; round < 35; ++round) rounds.step();
  EXPECT_EQ(rounds.unfinished(), 1);
  rounds.cancel(0);
  rounds.add({});
  rounds.finish();
  rounds.add({5});
  rounds.finish();
  EXPECT_EQ(rounds.encoded, 2);
}

TEST(ImageSchedule, ACachedPrefixSkipsTheTower) {
  ImageRounds rounds(kLargestTile, false, 40);
  for (const std::vector<int>& pictures : {std::vector{5, 11}, {5, 11, 10}}) {
    rounds.add(pictures);
    rounds.finish();
  }
  EXPECT_EQ(rounds.encoded, 3);
}

}  // namespace
}  // namespace forerun
