#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/stopwatch.h"
#include "server/runner.h"

namespace forerun::server {

// What the metrics keep of one sequence.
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

  void observe(const RoundReport& report);
  void observe(const Update& update, Timing& timing);
  void observe_abort();
  std::string text() const;

 private:
  struct Series;
  void observe_end(const Completion& completion, const Timing& timing);

  std::unique_ptr<Series> series_;
};

}  // namespace forerun::server
