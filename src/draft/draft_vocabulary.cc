#include "draft/draft_vocabulary.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"

namespace forerun {
namespace {

// The target's id for each token of a reduced draft vocabulary. Empty if the drafter has none.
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

// The target's head, reduced to the rows of `tokens`.
WeightSource rows_of_head(const DecoderConfig& target, Tensors& tensors, const std::vector<Token>& tokens) {
  const char* name = tensors.has("lm_head.weight") ? "lm_head.weight" : "model.embed_tokens.weight";
  return WeightLoader::as_bf16(select_rows(widened(tensors.matrix(name, {target.vocabulary, target.hidden})),
                                           static_cast<int>(tokens.size()),
                                           [tokens](int row) { return tokens[row]; }));
}

}  // namespace

void require_targets_width(const DecoderConfig& config, const Model& target, const char* borrowed) {
  if (config.hidden == target.info().hidden) return;
  fail(
      "the drafter takes the model's {}, but is {} wide and the model {}; use a drafter that was made for it",
      borrowed, config.hidden, target.info().hidden);
}

void DraftVocabulary::load(WeightLoader& loader, const DecoderConfig& config, const Model& target,
                           Tensors& target_tensors, const std::string& head_module) {
  Tensors& tensors = loader.tensors();
  const int vocabulary = target.info().vocabulary;
  if (tensors.has("embed_tokens.weight")) {
    loader.pack_later(embedding, loader.as_table(loader.table("embed_tokens", config.vocabulary, vocabulary,
                                                              config.hidden)));
  } else {
    require_targets_width(config, target, "embedding");
    embedding = target.embedding();
  }

  const bool has_head = tensors.has(head_module + ".weight");
  std::vector<Token> ids = read_reduced(tensors, vocabulary);
  const bool is_reduced = !ids.empty();
  if (!is_reduced) {
    ids.resize(has_head ? std::min(config.vocabulary, vocabulary) : vocabulary);
    std::iota(ids.begin(), ids.end(), 0);
  }
  tokens = loader.upload(ids);
  stored_columns = is_reduced ? tokens.size : config.vocabulary;
  if (has_head) {
    return loader.pack_later(
        head, loader.as_table(loader.table(head_module, stored_columns, tokens.size, config.hidden),
                              loader.precision()));
  }
  require_targets_width(config, target, "head");
  if (!is_reduced && !target.splits_head() && bits_in(loader.precision()) >= target.head()->bits) {
    head = target.head();
    return;
  }
  WeightSource source = rows_of_head(target.info(), target_tensors, ids);
  source.precision = loader.precision();
  loader.pack_later(head, std::move(source));
}

}  // namespace forerun
