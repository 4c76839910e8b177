#pragma once

#include <vector>

#include "base/notices.h"
#include "forerun/request.h"
#include "io/fields.h"

// Reads the bodies of /v1/embeddings and /v1/rerank, into a request for each text.
namespace forerun {

constexpr int kMaxPoolingInputs = 2048;  // OpenAI's limit

std::vector<Request> read_embedding_body(const Json& body, const Notify& notify);
std::vector<Request> read_rerank_body(const Json& body, const Notify& notify);

}  // namespace forerun
