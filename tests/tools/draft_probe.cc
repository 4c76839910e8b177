// draft_probe MODEL DRAFTER DEVICE CHOICES [bf16 [zero-first]]: runs the lines of token ids on standard input
// greedily, three at a time and in short chunks, and prints a line of JSON for every tree that the drafter
// grows. With bf16, no back end quantises the drafter.
#include <iostream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "backend/reference/reference_backend.h"
#include "load/device_context.h"
#include "load/drafter_setup.h"
#include "load/loaded_model.h"
#include "load/sizing.h"
#include "protocol/tree_json.h"
#include "runtime/engine_core.h"
#include "runtime/tokenized_request.h"
#include "support/buffers.h"

namespace forerun {
namespace {

constexpr int kTokens = 24;
constexpr int kNodes = 16;

// Prints the last round's draft trees. The downloads wait for rounds in flight.
void print_trees(Backend& backend, const RoundMemory& memory) {
  const std::vector<SequenceRows> runs = download(backend, memory.lanes[0].batch.runs);
  const std::vector<DraftTree> trees = download(backend, memory.lanes[0].trees);
  for (std::size_t seq = 0; seq < runs.size(); ++seq) {
    const DraftTree& tree = trees[seq];
    if (runs[seq].is_prefill || runs[seq].rows < 2) continue;
    const Json line{
        {"text", download(backend, memory.sequences.tokens[runs[seq].slot].first(runs[seq].cached + 1))},
        {"tokens", std::vector<int>(tree.token, tree.token + tree.size)},
        {"parents", std::vector<int>(tree.parent, tree.parent + tree.size)},
        {"scores", std::vector<float>(tree.score, tree.score + tree.size)}};
    std::cout << line << '\n';
  }
  upload(backend, memory.lanes[0].batch.runs,
         std::vector<SequenceRows>(runs.size()));  // so that none is printed twice
}

void run(EngineOptions options, bool unquantised) {
  const Notify quiet = notifier_of(options);
  const DeviceContext device{options.device == "reference" ? make_reference_backend()
                                                           : choose_backend(options, quiet)};
  if (unquantised && options.draft != "self") options.draft_quant = "none";
  LoadedModel loaded(options, device, open_model_folder(options.model));
  loaded.load_drafter();
  const Model& model = loaded.model();
  const Limits limits = choose_limits(model, loaded.neural(), options, quiet);
  const auto drafter = make_drafter(model, loaded.neural(), false, limits);
  EngineCore core(model, limits, {}, drafter.get());
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream ids(line);
    TokenizedRequest request = make_tokenized_request({std::istream_iterator<Token>(ids), {}},
                                                      {.max_tokens = kTokens, .temperature = 0},
                                                      model.info().vocabulary, limits.max_length);
    request.tree = static_tree(options.tree, deepest_of(loaded.neural()));
    core.add(request);
  }
  while (core.unfinished() > 0) {
    core.step();
    print_trees(model.backend(), core.runner().memory());
  }
}

}  // namespace
}  // namespace forerun

int main(int argc, char** argv) try {
  if (argc < 5 || argc > 7) return 2;
  forerun::run({.model = argv[1],
                .device = argv[3],
                .draft = argv[2],
                .tree = forerun::read_tree_choices(argv[4]),
                .draft_tokens = forerun::kNodes - 1,
                .max_batch = 3,
                .prefill_chunk = 11,
                .mtp_zero_first = argc == 7},
               argc >= 6);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
