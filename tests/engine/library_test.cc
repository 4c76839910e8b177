// Features that only the library has: custom draft functions and weight updates.
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "backend/cuda/cuda_backend.h"
#include "forerun/engine.h"
#include "support/buffers.h"

namespace forerun {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

NamedTensor random_tensor(const std::string& name, const std::vector<std::int64_t>& shape, int seed) {
  const Floats values = random_floats(seed, static_cast<int>(shape[0] * (shape.size() > 1 ? shape[1] : 1)));
  const auto bytes = std::as_bytes(std::span(values));
  return {name, "F32", shape, {bytes.begin(), bytes.end()}};
}

std::vector<NamedTensor> llama_tensors(int seed) {
  std::vector<NamedTensor> tensors{random_tensor("model.embed_tokens.weight", {50, 16}, seed),
                                   random_tensor("lm_head.weight", {50, 16}, seed + 1),
                                   random_tensor("model.norm.weight", {16}, seed + 2)};
  for (const std::string name :
       {"input_layernorm", "post_attention_layernorm", "self_attn.q_proj", "self_attn.k_proj",
        "self_attn.v_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}) {
    const std::vector<std::int64_t> shape(name.ends_with("norm") ? 1 : 2, 16);
    tensors.push_back(
        random_tensor("model.layers.0." + name + ".weight", shape, seed + static_cast<int>(tensors.size())));
  }
  return tensors;
}

class Library : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && find_gpu_problem()) GTEST_SKIP() << "this machine or build has no cuda";
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  std::string save(const std::vector<NamedTensor>& tensors) {
    const std::filesystem::path folder = root_ / std::to_string(saved_++);
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "config.json") << R"({"architectures": ["LlamaForCausalLM"], "model_type": "llama",
      "vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
      "num_attention_heads": 2, "max_position_embeddings": 128, "rms_norm_eps": 1e-6})";
    nlohmann::json header;
    std::string data;
    for (const NamedTensor& tensor : tensors) {
      header[tensor.name] = {{"dtype", "F32"},
                             {"shape", tensor.shape},
                             {"data_offsets", {data.size(), data.size() + tensor.data.size()}}};
      data.append(reinterpret_cast<const char*>(tensor.data.data()), tensor.data.size());
    }
    const std::uint64_t length = header.dump().size();
    std::ofstream(folder / "model.safetensors").write(reinterpret_cast<const char*>(&length), sizeof length)
        << header.dump() << data;
    return folder;
  }

  EngineOptions options_for(const std::vector<NamedTensor>& tensors, const std::string& draft) {
    return {.model = save(tensors),
            .device = GetParam(),
            .draft = draft,
            .with_lookup = false,
            .draft_tokens = 4,
            .threads = 1,
            .max_batch = 2};
  }

  static Completion finish(Engine& engine) {
    for (;;) {
      for (const Update& update : engine.step()) {
        if (update.completion) return *update.completion;
      }
    }
  }

  Completion answer(Engine& engine) const {
    engine.submit(request_);
    return finish(engine);
  }

  Request request_{std::vector<Token>(40, 7), {.max_tokens = 41, .seed = 1, .ignore_eos = true}};
  std::filesystem::path root_ =
      std::filesystem::path(testing::TempDir()) / ("library" + std::to_string(getpid()));
  int saved_ = 0;
};

TEST_P(Library, ADraftFunctionsTreeIsVerified) {
  Engine plain(options_for(llama_tensors(0), "none"));
  const Completion expected = answer(plain);
  EngineOptions options = options_for(llama_tensors(0), "auto");
  options.draft_function = [&](std::span<const Token> text, int max_drafts) {
    EXPECT_LE(max_drafts, 4);
    const auto next = [&](std::size_t ahead) {
      return expected.token_ids[std::min<std::size_t>(text.size() - 40 + ahead, 40)];
    };
    return Drafts{{(next(0) + 1) % 50, next(0), next(1), next(2), next(3)}, {-1, -1, 1, 2, 3}};
  };
  Engine engine(options);
  const Completion drafted = answer(engine);
  EXPECT_EQ(drafted.logprobs, expected.logprobs);
  EXPECT_EQ(drafted.stats.accepted, 30);  // the fifth draft exceeds the budget
  EXPECT_EQ(engine.info().drafter, "custom");
}

TEST_P(Library, ABadDraftIsReportedAndHarmsNoRequest) {
  Engine plain(options_for(llama_tensors(0), "none"));
  for (const auto& [bad, words] : {std::pair{Drafts{{50}}, "token id 50"},
                                   {Drafts{{1}, {0}}, "parent 0"},
                                   {Drafts{{1, 2}, {-1}}, "1 parents"}}) {
    EngineOptions options = options_for(llama_tensors(0), "auto");
    options.draft_function = [once = bad](std::span<const Token>, int) mutable {
      return std::exchange(once, {});
    };
    Engine engine(options);
    engine.submit(request_);
    EXPECT_THAT([&] { finish(engine); }, ThrowsMessage<Error>(HasSubstr(words)));
    EXPECT_EQ(finish(engine).logprobs, answer(plain).logprobs);
  }
}

TEST_P(Library, AnEmptyOrForeignPreparedRequestIsRefused) {
  Engine engine(options_for(llama_tensors(1), "none"));
  const Engine other(options_for(llama_tensors(1), "none"));
  EXPECT_THAT([&] { engine.start(PreparedRequest{}); }, ThrowsMessage<Error>(HasSubstr("prepare()")));
  EXPECT_THAT([] { PreparedRequest{}.prompt_token_ids(); }, ThrowsMessage<Error>(HasSubstr("empty")));
  const PreparedRequest foreign = other.prepare({std::vector<Token>{1, 2}});
  EXPECT_THAT([&] { engine.start(foreign); }, ThrowsMessage<Error>(HasSubstr("another engine")));
  EXPECT_EQ(engine.unfinished(), 0);
}

TEST_P(Library, UpdatedWeightsAnswerAsAFreshStartDoes) {
  std::vector<NamedTensor> tensors = llama_tensors(0);
  Engine engine(options_for(tensors, "self"));
  const Completion before = answer(engine);
  for (const int changed : {0, 2, 6}) {
    tensors[changed] = llama_tensors(100)[changed];
    engine.update_weights({tensors[changed]});
    Engine fresh(options_for(tensors, "self"));
    const Completion expected = answer(fresh);
    const Completion updated = answer(engine);
    EXPECT_EQ(updated.logprobs, expected.logprobs);
    EXPECT_EQ(updated.stats.accepted, expected.stats.accepted);
    EXPECT_NE(updated.logprobs, before.logprobs);
  }
}

TEST_P(Library, UpdatedWeightsShareNoKvFileWithTheOldOnes) {
  EngineOptions options = options_for(llama_tensors(0), "none");
  options.kv_dir = root_ / "kv";
  Engine fresh(options_for(llama_tensors(100), "none"));
  const auto answer_of_new_engine = [&] {
    Engine engine(options);
    return answer(engine);
  };
  const Completion old = answer_of_new_engine();
  ASSERT_EQ(answer_of_new_engine().stats.cached_tokens, 32);

  const Request other{std::vector<Token>(40, 8), request_.sampling};
  {
    Engine engine(options);
    engine.update_weights(llama_tensors(100));
    const Completion updated = answer(engine);
    EXPECT_EQ(updated.stats.cached_tokens, 0);
    EXPECT_EQ(updated.logprobs, answer(fresh).logprobs);
    engine.submit(other);
    finish(engine);
  }
  EXPECT_EQ(answer_of_new_engine().logprobs, old.logprobs);
  request_ = other;
  EXPECT_EQ(answer_of_new_engine().stats.cached_tokens, 0);
}

TEST_P(Library, AnIdFromBeforeAnUpdateNamesNoLaterRequest) {
  Engine engine(options_for(llama_tensors(0), "none"));
  const RequestId old = engine.submit(request_);
  finish(engine);
  engine.update_weights({});
  const RequestId fresh = engine.submit(request_);
  engine.cancel(old);
  EXPECT_EQ(engine.unfinished(), 1);
  engine.cancel(fresh);
  EXPECT_EQ(engine.unfinished(), 0);
}

TEST_P(Library, AnUpdatedDrafterChangesOnlyTheAcceptance) {
  Engine engine(options_for(llama_tensors(0), save(llama_tensors(100))));
  const Completion before = answer(engine);
  engine.update_weights(llama_tensors(0), WeightsOf::kDrafter);
  const Completion after = answer(engine);
  EXPECT_EQ(after.logprobs, before.logprobs);
  EXPECT_GT(after.stats.accepted, before.stats.accepted + 10);
}

TEST_P(Library, ARefusedUpdateChangesNothing) {
  Engine engine(options_for(llama_tensors(0), "none"));
  const Completion before = answer(engine);
  const NamedTensor good = llama_tensors(100)[0];
  for (const auto& [bad, words] : {std::pair{random_tensor("head", {16}, 0), "no tensor head"},
                                   {random_tensor("model.norm.weight", {15}, 0), "must have [16]"},
                                   {NamedTensor{"model.norm.weight", "I8", {16}}, "BF16, F16 or F32"},
                                   {NamedTensor{"model.norm.weight", "BF16", {16}}, "call for 32"}}) {
    const std::vector tensors{good, bad};
    EXPECT_THAT([&] { engine.update_weights(tensors); }, ThrowsMessage<Error>(HasSubstr(words)));
  }
  EXPECT_THAT([&] { engine.update_weights({good}, WeightsOf::kDrafter); },
              ThrowsMessage<Error>(HasSubstr("no weights of its own")));
  engine.submit(request_);
  EXPECT_THAT([&] { engine.update_weights({good}); }, ThrowsMessage<Error>(HasSubstr("unfinished")));
  finish(engine);
  engine.update_weights({});
  EXPECT_EQ(answer(engine).logprobs, before.logprobs);
}

INSTANTIATE_TEST_SUITE_P(On, Library, testing::Values("cpu", "cuda"),
                         [](const auto& own) { return own.param; });

}  // namespace
}  // namespace forerun
