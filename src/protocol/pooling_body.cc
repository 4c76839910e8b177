#include "protocol/pooling_body.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "protocol/openai_body.h"

namespace forerun {
namespace {

void report_unknown_field(const Json& body, std::initializer_list<std::string_view> known,
                          const Notify& notify) {
  for (const auto& [key, value] : body.items()) {
    if (value.is_null() || key == "model" || key == "user" || key == "truncate_prompt_tokens") continue;
    if (std::ranges::count(known, key) == 0)
      return notify(fmt::format("the field {} is not used", quote(key)));
  }
}

const Json& read_list(const Fields& fields, const char* key, const char* wanted) {
  const Json* list = fields.find(key);
  if (list == nullptr || !list->is_array() || list->empty()) fields.refuse(key, wanted);
  if (list->size() > kMaxPoolingInputs)
    fail("{} has {} entries, and the most is {}; send them in several requests", key, list->size(),
         kMaxPoolingInputs);
  return *list;
}

// Cohere's and Jina's clients may wrap a text as {"text": ...}.
std::string read_document(const Json& entry, std::size_t index) {
  const Json& text = entry.is_object() && entry.contains("text") ? entry["text"] : entry;
  if (!text.is_string()) fail("documents[{}] is {}, but must be a text", index, quote(entry));
  return text.get<std::string>();
}

}  // namespace

std::vector<Request> read_embedding_body(const Json& body, const Notify& notify) {
  constexpr const char* kWanted = "a text, token ids, or a list of either";
  const Fields fields(body, "");
  const PoolingParams params{.dimensions = fields.integer("dimensions"),
                             .truncate_to = fields.integer("truncate_prompt_tokens")};
  report_unknown_field(body, {"input", "dimensions", "encoding_format"}, notify);
  const Json* input = fields.find("input");
  if (input != nullptr && input->is_string())
    return {{.prompt = input->get<std::string>(), .pooling = params}};
  if (input != nullptr && !input->empty() && input->front().is_number())
    return {{.prompt = read_token_ids(fields, "input", kWanted), .pooling = params}};
  std::vector<Request> requests;
  for (const Json& entry : read_list(fields, "input", kWanted)) {
    Request& request = requests.emplace_back(Request{.pooling = params});
    if (entry.is_string()) {
      request.prompt = entry.get<std::string>();
    } else {
      const std::string name = fmt::format("input[{}]", requests.size() - 1);
      request.prompt = read_token_ids(Fields(Json{{name, entry}}, ""), name.c_str(), "a text or token ids");
    }
  }
  return requests;
}

std::vector<Request> read_rerank_body(const Json& body, const Notify& notify) {
  constexpr std::size_t kMaxRepeatedBytes = 64 << 20;
  const Fields fields(body, "");
  const PoolingParams params{.query = fields.required_text("query"),
                             .instruction = fields.text("instruction").value_or(""),
                             .truncate_to = fields.integer("truncate_prompt_tokens")};
  report_unknown_field(body, {"query", "documents", "instruction", "top_n", "return_documents"}, notify);
  const Json& documents = read_list(fields, "documents", "a list of texts");
  if ((params.query.value_or("").size() + params.instruction.size()) * documents.size() > kMaxRepeatedBytes)
    fail("the query, once for each document, takes over {} bytes; shorten it, or send fewer documents",
         kMaxRepeatedBytes);
  std::vector<Request> requests;
  for (const Json& entry : documents)
    requests.push_back({.prompt = read_document(entry, requests.size()), .pooling = params});
  return requests;
}

}  // namespace forerun
