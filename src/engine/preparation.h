#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "engine/output_processor.h"
#include "load/model_text.h"

namespace forerun {

// A request after validation, tokenization and grammar compilation.
struct Preparation {
  TokenizedRequest tokenized;
  OutputOptions output_options;
  ConstraintMaker make_constraint;  // empty without a grammar
  std::vector<std::string> notices;
};

Preparation prepare_request(const Request& request, const ModelText& text, int vocabulary, int max_length,
                            const std::stop_token& stop);

}  // namespace forerun
