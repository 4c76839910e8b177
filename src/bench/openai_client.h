#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/http.h"

namespace forerun {

// Times are in seconds since the request was sent.
struct StreamedAnswer {
  std::string text;
  std::vector<double> chunk_times;  // of the chunks with content, reasoning or a tool call
  double end_time = 0;              // of the last such chunk, or of the finish reason
  int prompt_tokens = 0;
  int output_tokens = 0;
  std::optional<int> cached_tokens;
};

// One connection to a server that speaks OpenAI's API.
class OpenAiClient {
 public:
  // The URL may end in /v1 or a slash. The key may be empty.
  OpenAiClient(std::string url, const std::string& api_key);

  const std::string& url() const { return url_; }

  // Returns `wanted` or, if that is empty, the server's first model. Throws if the server is unreachable.
  std::string choose_model(const std::string& wanted);

  // Sends a streaming request. Throws if it fails, is cut short or reports no usage.
  StreamedAnswer stream(const char* path, std::string body);

 private:
  std::string url_;
  std::vector<std::string> headers_;
  HttpClient http_;
};

}  // namespace forerun
