#pragma once

#include <climits>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "forerun/engine.h"
#include "models/bert.h"
#include "models/decoder_spec.h"

// What a model's files say about its embeddings or scores, as sentence-transformers reads them.
namespace forerun {

// A linear layer after pooling.
struct DenseSpec {
  enum class Activation { kIdentity, kTanh, kSigmoid };

  std::filesystem::path folder;  // empty for the model's own files
  std::string module;
  int inputs = 0;
  int outputs = 0;
  bool has_bias = true;
  Activation activation = Activation::kIdentity;
};

// A language model's score is the logit of `yes`, less that of `no`.
struct AnswerTokens {
  Token yes = 0;
  std::optional<Token> no;
};

struct MessageFormat {
  bool has_parts = false;  // a message's content is a list of parts, and not a string
  std::string variables_json = "{}";
};

struct PoolingSpec {
  Task task = Task::kEmbed;
  std::variant<BertConfig, DecoderSpec> body;
  int vocabulary = 0;
  int hidden = 0;
  int positions = 0;   // the most that --max-model-len may be
  int max_length = 0;  // its default

  Pooling pooling = Pooling::kMean;
  std::vector<DenseSpec> dense;
  bool normalizes = false;
  int dimensions = INT_MAX;  // by default, an embedding is cut to this many values

  // For a reranker. If it is a language model and `answer` is unset, the tokens are "yes" and "no".
  std::optional<AnswerTokens> answer;
  DenseSpec::Activation score_activation = DenseSpec::Activation::kSigmoid;

  std::string default_prompt;             // goes before each text, or into a system message
  std::optional<MessageFormat> messages;  // set if the input goes through the chat template

  bool is_encoder() const { return std::holds_alternative<BertConfig>(body); }
  bool scores_by_tokens() const { return task == Task::kRerank && !is_encoder(); }
};

// Nothing for a model that generates. Refuses options that do not suit the model. options.model must be a
// local path, where only the configs need to be present.
std::optional<PoolingSpec> read_pooling_spec(const EngineOptions& options, const Notify& notify);

}  // namespace forerun
