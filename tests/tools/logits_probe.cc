// logits_probe FOLDER DEVICE [QUANT KV_CACHE_DTYPE [LORA]]: for each line of token ids on standard input,
// prints the logits after the last one.
#include <iostream>
#include <iterator>
#include <sstream>

#include "backend/reference/reference_backend.h"
#include "load/device_context.h"
#include "load/loaded_model.h"
#include "load/sizing.h"
#include "runtime/engine_core.h"
#include "runtime/tokenized_request.h"
#include "support/buffers.h"

namespace forerun {
namespace {

void print_logits(const EngineOptions& options) {
  const Notify quiet = notifier_of(options);
  const DeviceContext device{options.device == "reference" ? make_reference_backend()
                                                           : choose_backend(options, quiet)};
  const LoadedModel loaded(options, device, open_model_folder(options.model));
  const Model& model = loaded.model();
  const Limits limits = choose_limits(model, nullptr, options, quiet);
  EngineCore core(model, limits, {}, nullptr);
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream ids(line);
    core.add(make_tokenized_request({std::istream_iterator<Token>(ids), {}}, {.max_tokens = 1},
                                    model.info().vocabulary, limits.max_length));
    while (core.unfinished() > 0) core.step();
    const Rows logits =
        download_rows(model.backend(), core.runner().memory().lanes[0].activations.logits.first(1));
    for (const float logit : logits[0]) std::printf("%.9g ", logit);
    std::printf("\n");
  }
}

}  // namespace
}  // namespace forerun

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 5 && argc != 6) return 2;
  forerun::EngineOptions options{.model = argv[1], .device = argv[2], .draft = "none", .max_batch = 1};
  if (argc == 6) options.lora = argv[5];
  if (argc >= 5) {
    options.quant = argv[3];
    options.kv_cache_dtype = argv[4];
  }
  forerun::print_logits(options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
