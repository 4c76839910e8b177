#include "draft/draft_vocabulary.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"

namespace forerun {
namespace {

// Empty without a reduced vocabulary.
std::vector<Token> read_reduced(Tensors& tensors, int vocabulary) {
  std::vector<Token> tokens;
  if (!tensors.has("d2t")) return tokens;
  for (const std::int64_t offset : tensors.integers("d2t")) {
    if (offset < 0 || offset >= vocabulary - std::ssize(tokens)) {
      fail(
          "the drafter's d2t has the offset {} at {}, which leads outside the model's {} tokens; use a "
          "drafter that was made for it",
          offset, tokens.size(), vocabulary);
    }
    tokens.push_back(static_cast<Token>(std::ssize(tokens) + offset));
  }
  return tokens;
}

WeightSource rows_of_head(const ModelConfig& target, Tensors& tensors, const std::vector<Token>& tokens) {
  const int width = target.hidden;
  const char* name = tensors.has("lm_head.weight") ? "lm_head.weight" : "model.embed_tokens.weight";
  const auto read_chosen = [tokens, width, read = tensors.matrix(name, target.vocabulary, width)](
                               int first, int count, Bf16* rows) {
    for (int i = 0; i < count; ++i) read(tokens[first + i], 1, rows + std::int64_t{i} * width);
  };
  WeightSource source{.outputs = static_cast<int>(tokens.size()), .inputs = width, .read = read_chosen};
  if (const std::optional<LoraTerm> term = tensors.lora(name, target.vocabulary, width))
    source.lora.push_back(term->with_outputs(source.outputs, [&](int row) { return tokens[row]; }));
  return source;
}

}  // namespace

void require_targets_width(const ModelConfig& shape, const Model& target, const char* borrowed) {
  if (shape.hidden == target.config().hidden) return;
  fail(
      "the drafter takes the model's {}, but is {} wide and the model {}; use a drafter that was made for it",
      borrowed, shape.hidden, target.config().hidden);
}

void DraftVocabulary::load(WeightLoader& loader, Tensors& tensors, const ModelConfig& shape,
                           const Model& target, Tensors& target_tensors, Arena& vectors,
                           const std::string& head_module) {
  const int vocabulary = target.config().vocabulary;
  if (tensors.has("embed_tokens.weight")) {
    loader.defer(embedding, loader.table("embed_tokens", shape.vocabulary, vocabulary, shape.hidden));
  } else {
    require_targets_width(shape, target, "embedding");
    embedding = target.embedding();
  }

  const bool own_head = tensors.has(head_module + ".weight");
  std::vector<Token> ids = read_reduced(tensors, vocabulary);
  const bool reduced = !ids.empty();
  if (!reduced) {
    ids.resize(own_head ? std::min(shape.vocabulary, vocabulary) : vocabulary);
    std::iota(ids.begin(), ids.end(), 0);
  }
  tokens = vectors.copy_of(ids);
  stored_columns = reduced ? tokens.size : shape.vocabulary;
  if (!own_head) require_targets_width(shape, target, "head");
  WeightSource source =
      own_head ? loader.table(head_module, stored_columns, tokens.size, shape.hidden, loader.precision())
               : rows_of_head(target.config(), target_tensors, ids);
  if (!own_head) source.precision = loader.precision();
  if (own_head || reduced || target.splits_head() || source.bits() < target.head()->bits) {
    loader.defer(head, source);
  } else {
    head = target.head();
  }
}

}  // namespace forerun
