#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "engine/output_processor.h"
#include "load/model_text.h"

namespace forerun {

// All that a request becomes before it runs, but for its drafts' shape.
struct Preparation {
  TokenizedRequest job;
  OutputOptions output_options;
  ConstraintMaker make_constraint;  // empty if the answer is free
  std::vector<std::string> notices;
};

Preparation prepare_request(const Request& request, const ModelText& text, int vocabulary, int max_length,
                            const std::stop_token& stop);

}  // namespace forerun
