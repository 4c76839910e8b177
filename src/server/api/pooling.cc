// /v1/embeddings and /v1/rerank
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "protocol/pooling_body.h"
#include "server/api/answer.h"

namespace forerun::server {
namespace {

// Collects a vector for each text, and writes a JSON object with a list of entries, one at a time.
class PoolingAnswer : public Answer {
 public:
  PoolingAnswer(ApiRequest api_request, const ServedModel& served, const char* id_prefix)
      : Answer(std::move(api_request), served, id_prefix), results_(sequences()) {}

  bool write_whole(std::string& body) final {
    if (written_ == 0) {
      body += fmt::format(
          R"({{"id":"{0}","created":{1},"model":{2},"usage":{{"prompt_tokens":{3},"total_tokens":{3}}},{4}:[)",
          id_, created_, dump_json(api_request().model), usage().prompt_tokens, start_list());
    }
    body.append(written_ > 0 ? "," : "").append(entry(written_));
    if (++written_ < entries()) return false;
    body += "]}";
    return true;
  }

 protected:
  // Prepares the entries, and returns the last fields up to the list's key.
  virtual const char* start_list() = 0;
  virtual int entries() const { return sequences(); }
  virtual std::string entry(int place) const = 0;

  std::vector<std::vector<float>> results_;

 private:
  void on_update(int sequence, Update update) final {
    if (update.completion) results_[sequence] = std::move(update.completion->pooled);
  }
  void on_abort(const ApiError& /*api_error*/) final {}

  int written_ = 0;
};

std::string in_base64(const std::vector<float>& values) {
  const auto bytes = static_cast<int>(sizeof(float) * values.size());
  std::vector<unsigned char> text((bytes + 2) / 3 * 4 + 1);
  const int size = EVP_EncodeBlock(text.data(), reinterpret_cast<const unsigned char*>(values.data()), bytes);
  return {text.begin(), text.begin() + size};
}

class EmbeddingAnswer final : public PoolingAnswer {
 public:
  EmbeddingAnswer(ApiRequest api_request, const ServedModel& served, bool is_base64)
      : PoolingAnswer(std::move(api_request), served, "embd-"), is_base64_(is_base64) {}

 private:
  const char* start_list() override { return R"("object":"list","data")"; }
  std::string entry(int place) const override {
    const std::vector<float>& values = results_[place];
    return fmt::format(
        R"({{"object":"embedding","index":{},"embedding":{}}})", place,
        is_base64_ ? '"' + in_base64(values) + '"' : fmt::format("[{}]", fmt::join(values, ",")));
  }

  bool is_base64_;
};

class RerankAnswer final : public PoolingAnswer {
 public:
  // `documents` is empty if the answer leaves them out.
  RerankAnswer(ApiRequest api_request, const ServedModel& served, std::vector<std::string> documents,
               int top_n)
      : PoolingAnswer(std::move(api_request), served, "rerank-"),
        documents_(std::move(documents)),
        top_n_(top_n) {}

 private:
  const char* start_list() override {
    order_.resize(sequences());
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::sort(order_, {}, [&](int i) { return std::pair(-results_[i][0], i); });
    return R"("results")";
  }
  int entries() const override { return top_n_ > 0 ? std::min(top_n_, sequences()) : sequences(); }
  std::string entry(int place) const override {
    const int index = order_[place];
    Json result{{"index", index}, {"relevance_score", results_[index][0]}};
    if (!documents_.empty()) result["document"] = {{"text", documents_[index]}};
    return dump_json(result);
  }

  std::vector<std::string> documents_;
  int top_n_;
  std::vector<int> order_;
};

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): all routes have one signature
std::unique_ptr<Answer> answer_embeddings(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  const std::string format = fields.text("encoding_format").value_or("float");
  if (format != "float" && format != "base64") fields.refuse("encoding_format", "float or base64");
  return std::make_unique<EmbeddingAnswer>(
      ApiRequest{served.name_for(fields.text("model")), read_embedding_body(body, served.notify)}, served,
      format == "base64");
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): all routes have one signature
std::unique_ptr<Answer> answer_rerank(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  const int top_n = fields.integer("top_n").value_or(0);
  if (top_n < 0) fields.refuse("top_n", "at least 1, or 0 for all documents");
  ApiRequest api_request{served.name_for(fields.text("model")), read_rerank_body(body, served.notify)};
  std::vector<std::string> documents;
  if (fields.flag("return_documents").value_or(true)) {
    for (const Request& request : api_request.requests)
      documents.push_back(std::get<std::string>(request.prompt));
  }
  return std::make_unique<RerankAnswer>(std::move(api_request), served, std::move(documents), top_n);
}

}  // namespace forerun::server
