// Bit-exactness for a model with recurrent layers, and sliding windows whose old blocks are freed.
#include "draft/model_drafter.h"
#include "draft/scripted_drafter.h"
#include "draft/tree_choices.h"
#include "engine/tiny_model.h"
#include "layers/gated_delta_net.h"
#include "runtime/tokenized_request.h"
#include "support/backends.h"
#include "support/stage.h"

namespace forerun {
namespace {

class Hybrid : public OnEachBackend {
 protected:
  static constexpr int kLength = 170;

  // Recurrent layers alternate with a sliding-window and a full attention layer.
  struct Layer final : DecoderLayer {
    using Config = std::optional<int>;  // the window, or none for a recurrent layer

    RmsNorm mixer_norm;
    std::unique_ptr<Sublayer> mixer;
    RmsNorm mlp_norm;
    Mlp mlp;

    Layer(const Builder& b, std::optional<int> window)
        : mixer_norm(b / "input_layernorm", {26, 1e-6F}),
          mlp_norm(b / "post_attention_layernorm", {26, 1e-6F}),
          mlp(b / "mlp", {26, 20}) {
      const Rope rope{.frequencies = {1, 0.2F, 0, 0}, .max_length = 512};
      if (window) {
        mixer = std::make_unique<GqaAttention>(
            b / "self_attn",
            GqaConfig{
                .hidden = 26, .heads = {2, 1, 8}, .rope = rope, .window = *window, .has_output_gate = true});
      } else {
        mixer =
            std::make_unique<GatedDeltaNet>(b / "linear_attn", DeltaNetConfig{26, {1, 2, 4, 34, 4}, 1e-6F});
      }
    }

    void attend(const Forward& f, Matrix residual) const override {
      (*mixer)(f, mixer_norm(f, residual), add_to(residual));
    }

    void feed_forward(const Forward& f, Matrix residual) const override {
      mlp(f, mlp_norm(f, residual), add_to(residual));
    }
  };

  static DecoderSpec spec(int window = 19) { return spec({std::nullopt, window, std::nullopt, 0}); }
  static DecoderSpec spec(const std::vector<Layer::Config>& layers) {
    return decoder_of<Layer>({.vocabulary = kTinyVocabulary,
                              .hidden = 26,
                              .num_layers = static_cast<int>(layers.size()),
                              .max_length = 512,
                              .norm = {26, 1e-6F}},
                             layers);
  }

  // Makes the recurrent state decay slowly, so that an error in it persists.
  struct Weights : TensorsView {
    using TensorsView::TensorsView;
    std::vector<float> vector(const std::string& name, int size) override {
      return name.ends_with("A_log") ? std::vector(size, -3.0F) : stored_.vector(name, size);
    }
  };

  Model make_model(Backend& on, bool frees_windows = true) {
    return {on, spec(), weights_, {}, {.frees_windows = frees_windows}};
  }

  // Adds a request, and its expected answer from a run without drafts that frees no window blocks.
  void add_job(std::vector<Token> prompt, int tokens) {
    requests_.push_back(make_tokenized_request(
        std::move(prompt), {.max_tokens = tokens, .seed = requests_.size()}, kTinyVocabulary, kLength));
    plain_.push_back(generate(make_model(backend(), false), roomy_limits(1, kLength, kLength, 1),
                              {requests_.back()}, nullptr)
                         .each[0]);
  }

  Answers with_random_trees(const Model& model, const Limits& limits, float acceptance) {
    ScriptedDrafter drafter(model.backend(), {limits.max_batch, kLength, kTinyVocabulary, acceptance, 1});
    for (std::size_t i = 0; i < requests_.size(); ++i)
      drafter.learn(requests_[i].tokens, requests_[i].sampling.seed, plain_[i].tokens);
    return generate(model, limits, requests_, &drafter);
  }

  std::vector<Token> prompt(int length) { return random_tokens(length, kTinyVocabulary, random_); }

  std::mt19937 random_{1};
  std::unique_ptr<Tensors> stored_ = make_random_tensors(1, true);
  Weights weights_{*stored_};
  std::vector<TokenizedRequest> requests_;
  std::vector<Answer> plain_;
};

TEST_P(Hybrid, GivesTheSameBitsWithRandomTreesChunksAndPreemption) {
  for (const int length : {1, 2, 35, 110}) add_job(prompt(length), 60);
  const auto threaded = with_threads(3);
  for (const auto [batch, chunk, nodes] : {std::array{1, 1, 3}, {4, 23, 21}, {3, 200, 64}}) {
    Limits limits = roomy_limits(batch, kLength, chunk, nodes);
    if (nodes == 21) limits.blocks = ceil_div(kLength, kBlockTokens);
    const Answers answers = with_random_trees(make_model(*threaded), limits, 0.9F);
    EXPECT_EQ(answers.each, plain_) << nodes << " nodes";
    EXPECT_GT(answers.accepted, 100) << nodes << " nodes";
    EXPECT_EQ(answers.preemptions > 0, nodes == 21);
  }
}

// The device is too small for two whole requests, so what a preempted one finds again has been on the host.
TEST_P(Hybrid, APreemptedRequestIsRestoredFromTheHost) {
  using Layers = std::vector<Layer::Config>;
  for (const Layers& layers :
       {Layers{0}, Layers{19, 0}, Layers{std::nullopt, 0}, Layers{std::nullopt, 19, 0}}) {
    SCOPED_TRACE(testing::PrintToString(layers));
    const Model model(backend(), spec(layers), weights_, {}, {.frees_windows = true});
    requests_.clear();
    for (const int length : {9, 20, 3, 14}) {
      requests_.push_back(make_tokenized_request(
          prompt(length), {.max_tokens = 100, .seed = requests_.size()}, kTinyVocabulary, kLength));
    }
    plain_ = generate(model, roomy_limits(4, kLength, kLength, 1), requests_, nullptr).each;
    Limits limits = roomy_limits(4, kLength, 23, 4);
    limits.idle_blocks = limits.blocks = ceil_div(kLength, kBlockTokens);
    const bool is_recurrent = !layers[0];
    limits.snapshots = is_recurrent ? 3 : 0;
    const Answers dropped = with_random_trees(model, limits, 0.7F);
    limits.tiers.slots = {60, model.info().expiring_window() > 0 ? 60 : 0, is_recurrent ? 30 : 0};
    const Answers restored = with_random_trees(model, limits, 0.7F);
    EXPECT_EQ(restored.each, plain_);
    EXPECT_GE(restored.preemptions, 3);
    // A recurrent request resumes at its last token, and others at their last full block.
    EXPECT_LE(restored.most_recomputed, is_recurrent ? 0 : kBlockTokens - 1);
    EXPECT_GT(dropped.most_recomputed, 2 * kBlockTokens);
  }
}

TEST_P(Hybrid, GivesTheSameBitsFromSnapshots) {
  const std::vector<Token> history = prompt(130);
  for (const int shared : {130, 130, 100, 105, 40, 130}) {
    std::vector<Token> tokens(history.begin(), history.begin() + shared);
    for (const Token token : prompt(9)) tokens.push_back(token);
    add_job(tokens, 12);
  }
  const Model model = make_model(backend());
  // Chunks of 31 end just before snapshot points, whose convolution inputs then come from the ring buffer.
  for (const auto [batch, chunk, snapshots, least] :
       {std::array{1, 31, 20, 128 + 64 + 96 + 128}, {4, 21, 20, 256}, {2, 200, 2, 128}}) {
    Limits limits = roomy_limits(batch, kLength, chunk, 6);
    limits.idle_blocks = limits.blocks = 60;
    limits.snapshots = snapshots;
    const Answers answers = with_random_trees(model, limits, 0.7F);
    EXPECT_EQ(answers.each, plain_) << chunk;
    EXPECT_GE(answers.cached, least) << chunk;
  }
}

// An agent's loop: each prompt is the last prompt, its answer and a tool's result. The turns end at every
// offset in a block. Every prompt is sent twice, since only one request can take a tail.
TEST_P(Hybrid, ContinuesFromTheEndOfAnAnswer) {
  const Model model = make_model(backend());
  const auto draft_model = make_self_drafter(model, weights_, {});
  constexpr int kLongest = 20 * kBlockTokens;
  Limits limits = roomy_limits(2, kLongest, 23, 5);
  limits.drafts.drafter = draft_model->profile();
  limits.idle_blocks = limits.blocks;
  limits.snapshots = 12;
  const auto drafter = draft_model->start(Arena(backend()), sizes_of(limits), false);
  EngineCore core(model, limits, {}, drafter.get());
  std::vector<Token> conversation = prompt(8);
  for (int turn = 0, known = 0; turn <= kBlockTokens; ++turn) {
    const TokenizedRequest request =
        make_tokenized_request(conversation, {.max_tokens = 12, .seed = turn}, kTinyVocabulary, kLongest);
    const Answer plain = generate(model, roomy_limits(1, kLongest, kLongest, 1), {request}, nullptr).each[0];
    const RequestId first = core.add(request);
    core.add(request);
    std::array<Answer, 2> answers;
    while (core.unfinished() > 0) {
      const StepReport report = core.step();
      for (const Admitted& admitted : report.admitted)
        EXPECT_TRUE(admitted.id != first || admitted.cached == known) << turn;
      for (const Progress& progress : report.progress) answers[progress.id - first].add(progress);
    }
    ASSERT_EQ(answers, (std::array{plain, plain})) << turn;
    conversation.insert(conversation.end(), plain.tokens.begin(), plain.tokens.end());
    known = static_cast<int>(conversation.size()) - 1;  // the last token was sampled, but never ran
    for (const Token token : prompt(5)) conversation.push_back(token);
  }
  EXPECT_EQ(core.total(&Scheduler::free_blocks), limits.blocks);
}

// The drafter has the target's weights, so a rejected draft means that a tree level began from a wrong state.
TEST_P(Hybrid, ItsOwnCopyDraftsWithoutAFault) {
  const Model model = make_model(backend());
  for (const auto& twin :
       {make_self_drafter(model, weights_, {}), make_model_drafter(model, model.spec(), weights_, {})}) {
    Limits limits = roomy_limits(2, kLength, 9, 9);
    limits.drafts.drafter = twin->profile();
    limits.drafts.drafter.usual_expand_chance = 0;
    const auto drafter = twin->start(Arena(backend()), sizes_of(limits), false);
    EngineCore core(model, limits, {}, drafter.get());
    for (const int length : {30, 1, 7}) {
      TokenizedRequest request = make_tokenized_request(prompt(length), {.max_tokens = 41, .temperature = 0},
                                                        kTinyVocabulary, kLength);
      request.tree = shape_from_choices({{0}, {1}, {0, 0}, {1, 0}, {0, 0, 0}, {1, 0, 0}, {0, 0, 0, 0}});
      core.add(request);
    }
    int rounds = 0;
    while (core.unfinished() > 0) {
      for (const Progress& progress : core.step().progress) {
        EXPECT_EQ(std::ssize(progress.samples), progress.drafts.verified_depth + 1) << twin->name();
        rounds += progress.drafts.verified_depth == 4 ? 1 : 0;
      }
    }
    EXPECT_GT(rounds, 20) << twin->name();
  }
}

// The instruction sets differ only in the ops, which have tests of their own.
FORERUN_TEST_ON(Hybrid, (std::vector<std::string>{"reference", "portable", "cuda"}));

}  // namespace
}  // namespace forerun
