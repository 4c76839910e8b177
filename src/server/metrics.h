#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/stopwatch.h"
#include "forerun/engine.h"

namespace forerun::server {

// One sequence's timestamps, for the latency histograms.
struct Timing {
  Stopwatch since_arrival;
  int prompt_tokens = 0;
  std::optional<double> first_token;
  double last_token = 0;
};

// Prometheus metrics under vLLM's names.
class Metrics {
 public:
  explicit Metrics(const std::string& model_name);
  ~Metrics();

  void observe(const EngineLoad& load, bool ran_round);
  void observe(const Update& update, Timing& timing);
  void observe_abort();
  std::string text() const;

 private:
  struct Series;
  void observe_end(const Completion& completion, const Timing& timing);

  std::unique_ptr<Series> series_;
};

}  // namespace forerun::server
