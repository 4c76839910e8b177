#include <pybind11/functional.h>

#include <nlohmann/json.hpp>

#include "engine/engine_loop.h"
#include "io/request_json.h"
#include "protocol/answer_json.h"
#include "protocol/openai_body.h"
#include "protocol/pooling_body.h"
#include "protocol/tree_json.h"
#include "protocol/vllm_options.h"
#include "python/bindings.h"

namespace forerun::python {
namespace {

using namespace py::literals;

using DraftLists = std::pair<std::vector<Token>, std::vector<int>>;
using PythonDrafter = std::function<DraftLists(std::vector<Token> text, int max_drafts)>;

// The JSON fields are named after LLM's arguments, so type errors name those.
EngineOptions read_options(const std::string& text, decltype(EngineOptions::on_notice) on_notice) {
  const Json json = parse_json(text, "the arguments");
  const Fields fields(json, "");
  EngineOptions options;
  options.on_notice = std::move(on_notice);
  for (const auto& [key, target] : {std::pair{"model", &options.model},
                                    {"device", &options.device},
                                    {"draft", &options.draft},
                                    {"lora", &options.lora},
                                    {"mmproj", &options.mmproj},
                                    {"task", &options.task},
                                    {"kv_dir", &options.kv_dir},
                                    {"allowed_local_media_path", &options.allowed_local_media_path},
                                    {"quantization", &options.quant},
                                    {"draft_quantization", &options.draft_quant},
                                    {"kv_cache_dtype", &options.kv_cache_dtype}}) {
    *target = fields.text(key).value_or(*target);
  }
  for (const auto& [key, target] : {std::pair{"draft_tokens", &options.draft_tokens},
                                    {"draft_window", &options.draft_window},
                                    {"threads", &options.threads},
                                    {"cpu_experts", &options.cpu_experts},
                                    {"cpu_layers", &options.cpu_layers},
                                    {"max_model_len", &options.max_model_len},
                                    {"max_num_seqs", &options.max_batch},
                                    {"prefill_chunk", &options.prefill_chunk},
                                    {"image_max_tokens", &options.image_max_tokens},
                                    {"kv_cache_tokens", &options.kv_cache_tokens}}) {
    *target = fields.integer(key);
  }
  for (const auto& [key, target] : {std::pair{"lookup", &options.with_lookup},
                                    {"enable_prefix_caching", &options.prefix_cache},
                                    {"language_model_only", &options.language_model_only},
                                    {"enable_expert_parallel", &options.parallel.spreads_experts}}) {
    *target = fields.flag(key).value_or(*target);
  }
  options.allowed_media_domains = fields.texts("allowed_media_domains");
  options.parallel.tensor = fields.count("tensor_parallel_size");
  options.parallel.pipeline = fields.count("pipeline_parallel_size");
  options.parallel.decode_context = fields.count("decode_context_parallel_size");
  options.parallel.data = fields.count("data_parallel_size");
  options.expert_cache_gib = fields.number("expert_cache_gib");
  options.kv_host_gib = fields.number("kv_host_gib");
  options.kv_dir_gib = fields.number("kv_dir_gib").value_or(options.kv_dir_gib);
  options.memory_share = fields.number("gpu_memory_utilization");
  if (const auto given = fields.text("chat_template")) options.chat_template = read_chat_template(*given);
  if (const Json* config = fields.find("speculative_config"))
    read_speculative_config(*config, "speculative_config", options);
  if (const Json* tree = fields.find("tree")) options.tree = read_tree_choices(tree->dump());
  return options;
}

std::unique_ptr<EngineLoop> make_engine(const std::string& text, PythonDrafter drafter,
                                        decltype(EngineOptions::on_notice) on_notice,
                                        decltype(EngineOptions::on_download) on_download) {
  const WithoutGil released;
  EngineOptions options = read_options(text, std::move(on_notice));
  options.on_download = std::move(on_download);
  if (drafter) {
    options.draft_function = [drafter = std::move(drafter)](std::span<const Token> so_far, int max_drafts) {
      auto [tokens, parents] = drafter({so_far.begin(), so_far.end()}, max_drafts);
      return Drafts{std::move(tokens), std::move(parents)};
    };
  }
  return Engine::follow(options) ? nullptr
                                 : std::make_unique<EngineLoop>(options, EngineLoop::Policy::kFairShare);
}

py::dict describe(const EngineLoop& loop) {
  const EngineInfo& info = loop.engine().info();
  const SamplingParams& params = info.default_sampling;
  const py::dict sampling("temperature"_a = params.temperature, "top_k"_a = params.top_k,
                          "top_p"_a = params.top_p, "min_p"_a = params.min_p,
                          "repetition_penalty"_a = params.repetition_penalty);
  return py::dict("device"_a = info.device, "hardware"_a = info.hardware, "drafter"_a = info.drafter,
                  "max_model_len"_a = info.max_model_len, "max_num_seqs"_a = info.max_batch,
                  "vocabulary"_a = info.vocabulary, "default_sampling"_a = sampling);
}

PreparedRequest prepare(const EngineLoop& loop, const std::string& body, bool prompt_logprobs) {
  Request request = read_openai_body(parse_request(body, "the request"), {});
  request.sampling.prompt_logprobs = prompt_logprobs;
  return loop.engine().prepare(request);
}

PreparedRequest prepare_pooling(const EngineLoop& loop, const std::string& text) {
  const Json body = parse_request(text, "the request");
  const auto read = body.contains("query") ? read_rerank_body : read_embedding_body;
  return loop.engine().prepare(read(body, [](const std::string&) {})[0]);
}

py::list list_of(const std::vector<ScoredToken>& tokens) {
  py::list list;
  for (const ScoredToken& scored : tokens) {
    py::list alternatives;
    for (const auto& [token, logprob] : scored.alternatives)
      alternatives.append(py::make_tuple(token, logprob));
    list.append(py::make_tuple(scored.token, scored.logprob, alternatives));
  }
  return list;
}

py::dict ending_of(const Completion& completion) {
  constexpr const char* kReasons[] = {"stop", "length", "error"};
  const Stats& stats = completion.stats;
  const Json message = message_json(completion, [](int index) { return "call_" + std::to_string(index); });
  const py::dict metrics("rounds"_a = stats.rounds, "drafted"_a = stats.drafted,
                         "accepted"_a = stats.accepted, "prefill_seconds"_a = stats.prefill_seconds,
                         "decode_seconds"_a = stats.decode_seconds);
  return py::dict("finish_reason"_a = kReasons[static_cast<int>(completion.finish_reason)],
                  "stop_reason"_a = completion.stopped_by, "error"_a = completion.error,
                  "message_json"_a = dump_json(message), "cached_tokens"_a = stats.cached_tokens,
                  "metrics"_a = metrics, "pooled"_a = completion.pooled);
}

// Sequences submitted together. Whichever thread pumps the loop leaves their updates here for their caller.
class Submission {
 public:
  using Updates = std::vector<std::pair<int, Update>>;

  Submission(EngineLoop& loop, std::vector<EngineLoop::Sequence> sequences) : loop_(loop) {
    const auto sink = [inbox = inbox_](int index, Update update) {
      const std::scoped_lock lock(inbox->mutex);
      inbox->updates.emplace_back(index, std::move(update));
    };
    handle_ = loop.submit(std::move(sequences), sink, [inbox = inbox_](const std::exception&) {
      const std::scoped_lock lock(inbox->mutex);
      inbox->failure = std::current_exception();
    });
  }

  // Takes about a round, and may return nothing.
  Updates wait() {
    const WithoutGil released;
    if (Updates ready = take(); !ready.empty()) return ready;
    loop_.pump();
    return take();
  }
  void close() { handle_.reset(); }

 private:
  struct Inbox {
    std::mutex mutex;
    Updates updates;
    std::exception_ptr failure;
  };

  Updates take() {
    const std::scoped_lock lock(inbox_->mutex);
    if (inbox_->failure) std::rethrow_exception(inbox_->failure);
    return std::exchange(inbox_->updates, {});
  }

  EngineLoop& loop_;
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  EngineLoop::Handle handle_;
};

py::list wait(Submission& submission) {
  py::list list;
  for (const auto& [index, update] : submission.wait()) {
    list.append(py::make_tuple(index, update.text, list_of(update.tokens), list_of(update.prompt_tokens),
                               update.completion ? ending_of(*update.completion) : py::dict()));
  }
  return list;
}

// Each tensor is copied before the next is asked for, so the caller's host copies never pile up.
void update_weights(EngineLoop& loop, const py::iterable& named, bool of_drafter) {
  std::vector<NamedTensor> tensors;
  for (const py::handle entry : named) {
    const auto [name, dtype, shape, capsule] =
        entry.cast<std::tuple<std::string, std::string, std::vector<std::int64_t>, py::object>>();
    const DLTensor& bytes = tensor_in(capsule);
    const WithoutGil released;
    tensors.push_back(
        {name, dtype, shape, {data_of<std::byte>(bytes), data_of<std::byte>(bytes) + bytes.shape[0]}});
  }
  const WithoutGil released;
  loop.update_weights(std::move(tensors), of_drafter ? WeightsOf::kDrafter : WeightsOf::kModel);
}

}  // namespace

void bind_engine(py::module_& module) {
  const py::call_guard<WithoutGil> without_gil;
  py::class_<PreparedRequest>(module, "Request").def("prompt_token_ids", &PreparedRequest::prompt_token_ids);
  py::class_<Submission>(module, "Submission").def("wait", wait).def("close", &Submission::close);
  py::class_<EngineLoop>(module, "Engine")
      .def("describe", describe)
      .def("prepare", prepare, without_gil)
      .def("prepare_pooling", prepare_pooling, without_gil)
      .def(
          "submit",
          [](EngineLoop& loop, std::vector<EngineLoop::Sequence> sequences) {
            return std::make_unique<Submission>(loop, std::move(sequences));
          },
          py::keep_alive<0, 1>())
      .def("update_weights", update_weights)
      .def(
          "tokenize",
          [](const EngineLoop& loop, const std::string& text, bool add_special_tokens) {
            return loop.engine().tokenize(text, add_special_tokens);
          },
          without_gil)
      .def(
          "detokenize",
          [](const EngineLoop& loop, const std::vector<Token>& tokens) {
            return loop.engine().detokenize(tokens);
          },
          without_gil)
      .def("token_bytes",
           [](const EngineLoop& loop, Token token) { return py::bytes(loop.engine().token_bytes(token)); });
  module.def("make_engine", make_engine);
}

}  // namespace forerun::python
