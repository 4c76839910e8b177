#include "engine/pooler.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "load/options.h"

namespace forerun {

Pooler::Pooler(const EngineOptions& local, PoolingSpec spec, const std::shared_ptr<DeviceContext>& device)
    : notify_(each_once(notifier_of(local))),
      device_(device),
      spec_(std::move(spec)),
      text_(ModelFiles(local.model), spec_.vocabulary, notify_),
      tokenizer_(spec_, text_, ModelFiles(local.model), local.chat_template),
      tensors_(open_stored_tensors(local.model, Role::kPooling, notify_)),
      head_(spec_, *tensors_, tokenizer_.answer(), notify_),
      model_(*device_->backend, spec_, *tensors_, local, notify_),
      limits_(PoolingRunner::choose_limits(model_, spec_, local, notify_)),
      runner_(model_, spec_, limits_),
      info_{.device = device_->backend->traits().name,
            .hardware = device_->backend->traits().detail,
            .drafter = "none",
            .max_model_len = limits_.max_length,
            .max_batch = limits_.max_batch,
            .memory = fmt::format("memory: weights {}, KV and activations {}\n",
                                  format_bytes(static_cast<double>(model_.stack().bytes().device)),
                                  format_bytes(static_cast<double>(runner_.bytes()))),
            .vocabulary = spec_.vocabulary,
            .task = spec_.task} {}

EngineParts::Prepared Pooler::prepare(const Request& request, const std::stop_token& stop) const {
  if (stop.stop_requested()) fail("the request was cancelled");
  const PoolingParams params = request.pooling.value_or(PoolingParams{});
  check_range("dimensions", params.dimensions, 1, head_.size());
  if (!request.images.empty()) fail("the request has images, but only text can be embedded or reranked");
  PoolingInput input = tokenizer_.encode(request.prompt, params, limits_.max_length);
  input.tokens.shrink_to_fit();  // after truncation
  input.dimensions = params.dimensions.value_or(std::min(head_.size(), spec_.dimensions));
  return std::make_shared<const PoolingInput>(std::move(input));
}

RequestId Pooler::start(const Prepared& prepared, int /*choice*/) {
  runner_.add(next_id_, std::get<std::shared_ptr<const PoolingInput>>(prepared));
  return next_id_++;
}

std::vector<Update> Pooler::step() {
  std::vector<Update> updates;
  for (auto& [id, input, state] : runner_.step()) {
    Completion completion{.prompt_token_ids = input->tokens,
                          .pooled = head_(std::move(state), input->dimensions)};
    if (!std::ranges::all_of(completion.pooled, [](float value) { return std::isfinite(value); }))
      completion = {
          .finish_reason = FinishReason::kError,
          .error = "the model's result is not finite; its weights may be damaged, so fetch them again"};
    updates.push_back({.id = id, .completion = std::move(completion)});
  }
  return updates;
}

EngineLoad Pooler::load() const {
  const int running = runner_.in_next_batch();
  return {.running = running, .waiting = unfinished() - running, .blocks = limits_.blocks()};
}

void Pooler::update_weights(std::vector<NamedTensor> /*tensors*/, WeightsOf /*owner*/) {
  fail("the weights of a model that {} cannot be updated; save them and start again", describe(spec_.task));
}

}  // namespace forerun
