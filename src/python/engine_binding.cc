#include <pybind11/functional.h>

#include <nlohmann/json.hpp>

#include "protocol/answer_json.h"
#include "protocol/openai_body.h"
#include "engine/shared_engine.h"
#include "protocol/tree_json.h"
#include "protocol/vllm_options.h"
#include "io/request_json.h"
#include "python/bindings.h"

namespace forerun::python {
namespace {

using namespace py::literals;

using DraftLists = std::pair<std::vector<Token>, std::vector<int>>;
using PythonDrafter = std::function<DraftLists(std::vector<Token> text, int max_drafts)>;

// The fields have the names of LLM's arguments, so that errors name those.
EngineOptions read_options(const std::string& text, decltype(EngineOptions::on_notice) on_notice) {
  const Json json = parse_json(text, "the arguments");
  const Fields fields(json, "");
  EngineOptions options;
  options.on_notice = std::move(on_notice);
  for (const auto& [key, target] : {std::pair{"model", &options.model},
                                    {"device", &options.device},
                                    {"draft", &options.draft},
                                    {"lora", &options.lora},
                                    {"quantization", &options.quant},
                                    {"draft_quantization", &options.draft_quant},
                                    {"kv_cache_dtype", &options.kv_cache_dtype}}) {
    *target = fields.text(key).value_or(*target);
  }
  for (const auto& [key, target] : {std::pair{"draft_tokens", &options.draft_tokens},
                                    {"draft_window", &options.draft_window},
                                    {"threads", &options.threads},
                                    {"max_model_len", &options.max_model_len},
                                    {"max_num_seqs", &options.max_batch},
                                    {"prefill_chunk", &options.prefill_chunk},
                                    {"kv_cache_tokens", &options.kv_cache_tokens}}) {
    *target = fields.integer(key);
  }
  for (const auto& [key, target] : {std::pair{"lookup", &options.with_lookup},
                                    {"enable_prefix_caching", &options.prefix_cache},
                                    {"enable_expert_parallel", &options.parallel.spreads_experts}}) {
    *target = fields.flag(key).value_or(*target);
  }
  options.parallel.tensor = fields.count("tensor_parallel_size");
  options.parallel.data = fields.count("data_parallel_size");
  options.memory_share = fields.number("gpu_memory_utilization");
  if (const auto given = fields.text("chat_template")) options.chat_template = read_chat_template(*given);
  if (const Json* config = fields.find("speculative_config"))
    read_speculative_config(*config, "speculative_config", options);
  if (const Json* tree = fields.find("tree")) options.tree = read_tree_choices(tree->dump());
  return options;
}

std::unique_ptr<SharedEngine> make_engine(const std::string& text, PythonDrafter drafter,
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
  return Engine::follow(options) ? nullptr : std::make_unique<SharedEngine>(options);
}

py::dict describe(const SharedEngine& shared) {
  const EngineInfo& info = shared.engine().info();
  const SamplingParams& params = info.default_sampling;
  const py::dict sampling("temperature"_a = params.temperature, "top_k"_a = params.top_k,
                          "top_p"_a = params.top_p, "min_p"_a = params.min_p,
                          "repetition_penalty"_a = params.repetition_penalty);
  return py::dict("device"_a = info.device, "hardware"_a = info.hardware, "drafter"_a = info.drafter,
                  "max_model_len"_a = info.max_model_len, "max_num_seqs"_a = info.max_batch,
                  "vocabulary"_a = info.vocabulary, "default_sampling"_a = sampling);
}

PreparedRequest prepare(const SharedEngine& shared, const std::string& body, bool prompt_logprobs) {
  Request request = read_openai_body(parse_request(body, "the request"), {});
  request.sampling.prompt_logprobs = prompt_logprobs;
  return shared.engine().prepare(request);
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

std::string ending_of(const Completion& completion) {
  constexpr const char* kReasons[] = {"stop", "length", "error"};
  const Stats& stats = completion.stats;
  Json ending{
      {"finish_reason", kReasons[static_cast<int>(completion.finish_reason)]},
      {"stop_reason", nullptr},
      {"error", completion.error},
      {"message", message_json(completion.parts, [](int index) { return "call_" + std::to_string(index); })},
      {"cached_tokens", stats.cached_tokens},
      {"metrics",
       {{"rounds", stats.rounds},
        {"drafted", stats.drafted},
        {"accepted", stats.accepted},
        {"prefill_seconds", stats.prefill_seconds},
        {"decode_seconds", stats.decode_seconds}}}};
  if (const auto* text = std::get_if<std::string>(&completion.stopped_by)) ending["stop_reason"] = *text;
  if (const auto* token = std::get_if<Token>(&completion.stopped_by)) ending["stop_reason"] = *token;
  return dump_json(ending);
}

py::list wait(SharedEngine& shared, SharedEngine::CallId call) {
  std::vector<Update> updates;
  {
    const WithoutGil released;
    updates = shared.wait(call);
  }
  py::list list;
  for (const Update& update : updates) {
    list.append(py::make_tuple(update.id, update.text, list_of(update.tokens), list_of(update.prompt_tokens),
                               update.completion ? ending_of(*update.completion) : ""));
  }
  return list;
}

SharedEngine::CallId open(SharedEngine& shared,
                          const std::vector<std::pair<PreparedRequest, int>>& requests) {
  std::vector<SharedEngine::Order> orders;
  for (const auto& [request, choices] : requests) {
    for (int choice = 0; choice < choices; ++choice) orders.push_back({request, choice});
  }
  return shared.open(std::move(orders));
}

// Each tensor is copied before the next is asked for, so the caller's host copies never pile up.
void update_weights(SharedEngine& shared, const py::iterable& named, bool of_drafter) {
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
  shared.update_weights(std::move(tensors), of_drafter ? WeightsOf::kDrafter : WeightsOf::kModel);
}

}  // namespace

void bind_engine(py::module_& module) {
  const py::call_guard<WithoutGil> without_gil;
  py::class_<PreparedRequest>(module, "Request").def("prompt_token_ids", &PreparedRequest::prompt_token_ids);
  py::class_<SharedEngine>(module, "Engine")
      .def("describe", describe)
      .def("prepare", prepare, without_gil)
      .def("open", open)
      .def("wait", wait)
      .def("close", &SharedEngine::close)
      .def("update_weights", update_weights)
      .def(
          "tokenize",
          [](const SharedEngine& shared, const std::string& text, bool add_special_tokens) {
            return shared.engine().tokenize(text, add_special_tokens);
          },
          without_gil)
      .def(
          "detokenize",
          [](const SharedEngine& shared, const std::vector<Token>& tokens) {
            return shared.engine().detokenize(tokens);
          },
          without_gil)
      .def("token_bytes", [](const SharedEngine& shared, Token token) {
        return py::bytes(shared.engine().token_bytes(token));
      });
  module.def("make_engine", make_engine);
}

}  // namespace forerun::python
