#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "forerun/drafts.h"
#include "forerun/error.h"
#include "forerun/request.h"
#include "forerun/weights.h"

namespace forerun {

// For a program that mpirun starts tensor * data * context * pipeline times. See Engine::follow().
struct ParallelOptions {
  int tensor = 1;
  int data = 1;  // max_batch and kv_cache_tokens apply to each replica
  int context = 1;
  std::optional<int> experts;     // by default 1, or all ranks if there are several replicas
  bool spreads_experts = false;   // makes `experts` default to all ranks
  std::string exchange = "auto";  // or "all-gather", "all-to-all", "low-latency", "fused"
  int pipeline = 1;               // stages, which each have `tensor` ranks
  // Ranks that shard each request's KV by position. With `tensor` > 1 they are some of those, else ranks of
  // their own.
  int decode_context = 1;
};

enum class PromptForm { kAny, kText, kChat };

enum class Task { kGenerate, kEmbed, kRerank };

struct EngineOptions {
  std::string model;            // a folder, a GGUF file or a hub id
  std::string device = "auto";  // or "cpu", "cuda"
  // Or "none", "lookup", "self", "mtp", or the folder, GGUF file or hub id of a drafter or a smaller model.
  std::string draft = "auto";
  bool with_lookup = true;  // lookup adds its drafts to a neural drafter's

  TreeChoices tree;  // a static tree for a neural drafter; empty for dynamic trees

  // The engine chooses the values that are unset.
  std::optional<int> draft_tokens;  // fixes the most drafts for one request in one round, up to 63
  std::optional<int> threads;
  std::optional<int> max_model_len;  // prompt and output together
  std::optional<int> max_batch;
  std::optional<int> prefill_chunk;    // prompt tokens in one round; unset: sized by time
  std::optional<int> kv_cache_tokens;  // for all requests together

  // on_notice reports every choice that the user might not expect.
  std::function<void(const std::string& message)> on_notice;
  std::function<void(const std::string& file, std::uint64_t done, std::uint64_t total)> on_download;

  // The most recent tokens that a neural drafter attends to. A window makes it cheaper in a long context.
  std::optional<int> draft_window;

  bool prefix_cache = true;  // requests with a common prefix share its KV, even after one has ended

  // vLLM's gpu_memory_utilization: the share of the device's whole memory for weights, KV and activations.
  std::optional<double> memory_share;
  std::optional<std::string> chat_template;  // Jinja source, in place of the model's

  bool mtp_zero_first = false;  // an MTP layer sees zeros for the embedding at position 0, as in vLLM
  ParallelOptions parallel;

  // Quantization at load. `quant` and `kv_cache_dtype` change the model's output; `draft_quant` never does.
  std::string quant = "none";           // or "int8", "int4", "fp8"
  std::string draft_quant = "auto";     // or one of those; "auto" is int4 for "self", else `quant` or int8
  std::string kv_cache_dtype = "auto";  // which is "bf16", or "int8"

  // A custom drafter, in place of `draft`. It is asked for `draft_tokens` drafts a round, by default 7. If it
  // throws or returns malformed drafts, the round runs without them and the next step() throws that error. No
  // request is harmed.
  DraftFunction draft_function;

  std::string lora;  // the folder or hub id of a PEFT adapter, which runs beside the weights

  // The kind of prompts to expect. A model that lacks the tokenizer or chat template for them is refused
  // before its weights load.
  PromptForm prompt_form = PromptForm::kAny;

  std::string task = "auto";  // as the model's files say, or "generate", "embed", "rerank"

  bool language_model_only = false;  // leaves the vision tower out, so the model reads only text
  std::string mmproj;                // a GGUF model's vision tower; by default, the file beside the model
  // Pictures are scaled to about this many tokens at most. Unset, the model's files give the limit.
  std::optional<int> image_max_tokens;
  // What an image's link may name. By default, no link is read.
  std::vector<std::string> allowed_media_domains;  // for http and https URLs: HOST, or HOST:PORT
  std::string allowed_local_media_path;            // for file URLs: a folder

  // The prefix cache's lower tiers. Unset, a GPU's entries may spill to a quarter of the host's free memory.
  std::optional<double> kv_host_gib;
  std::string kv_dir;  // a folder that keeps the entries across restarts; they reveal the prompts
  double kv_dir_gib = 32;

  // For a GPU: the first this many layers keep their experts, or all their matmuls, in host memory. The
  // default is the fewest that let the model fit.
  std::optional<int> cpu_experts;
  std::optional<int> cpu_layers;
  std::optional<double>
      expert_cache_gib;  // of the GPU, for the most used of those experts; unset: what is spare
};

struct EngineInfo {
  std::string device;  // "cpu" or "cuda"
  std::string hardware;
  std::string drafter;
  int max_model_len = 0;
  int max_batch = 0;
  // What the model's generation_config.json recommends. If that file does not ask for sampling, only its
  // repetition penalty is used, and `samples_by_default` is false.
  SamplingParams default_sampling;
  bool samples_by_default = false;
  std::string memory;  // a readable summary of the model's and the drafter's memory
  int vocabulary = 0;  // the vocabulary's size
  Task task = Task::kGenerate;
};

struct EngineLoad {
  int running = 0;
  int waiting = 0;
  int blocks = 0;  // of the KV cache
  int used_blocks = 0;
  int preemptions = 0;     // since the start
  bool is_saving = false;  // writes to `kv_dir` are pending; step() advances them, also without requests
};

class EngineParts;

// A validated and tokenized request, with its grammar compiled. Only its own engine can start it.
class PreparedRequest {
 public:
  const std::vector<Token>& prompt_token_ids() const;

 private:
  friend class Engine;
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

// Runs requests on one model, with continuous batching. A request's tokens and log-probabilities do not
// depend on the drafter or on the other requests. One thread at a time may use an engine, but any thread may
// call info(), prepare(), tokenize(), detokenize() and token_bytes(). Bad input throws an Error.
class Engine {
 public:
  explicit Engine(const EngineOptions& options);
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // With several ranks, each calls this first, with the same options. On the first rank it returns false at
  // once, and that rank makes the Engine. The other ranks work until it is destroyed, and then get true.
  static bool follow(const EngineOptions& options);

  const EngineInfo& info() const;

  // Queues a request. A refused request does not affect the others.
  RequestId submit(const Request& request);
  // prepare() and start() are submit() in two steps. prepare() may be slow, and throws an Error soon after
  // `stop` is requested. Choice `i` uses the request's seed plus `i`.
  PreparedRequest prepare(const Request& request, const std::stop_token& stop = {}) const;
  RequestId start(const PreparedRequest& request, int choice = 0);
  // Ends a request without any further update. Does nothing if it has already ended.
  void cancel(RequestId id);
  // The number of requests that were submitted and have not ended.
  int unfinished() const;
  // Runs one round. A round of prefill alone may give no update.
  std::vector<Update> step();
  // Throws a pending error of `draft_function` now, rather than from the next step().
  void check_drafter();
  EngineLoad load() const;

  // Replaces weights, so that later answers equal those of an engine started on files with these tensors. The
  // choice of drafter stays, and the prefix cache is emptied. No request may be unfinished. The tensors are
  // kept in host memory. If one is refused, nothing changes.
  void update_weights(std::vector<NamedTensor> tensors, WeightsOf owner = WeightsOf::kModel);

  // `add_special_tokens` concerns only a prompt of text.
  std::vector<Token> tokenize(const decltype(Request::prompt)& prompt, bool add_special_tokens = true) const;
  std::string detokenize(const std::vector<Token>& tokens) const;  // keeps special tokens
  std::string token_bytes(Token token) const;                      // may be a partial character

 private:
  std::unique_ptr<EngineParts> parts_;
};

}  // namespace forerun
