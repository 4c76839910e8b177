#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "io/json_lines.h"
#include "server/api/answer.h"

namespace forerun::cli {

// One request of an input file, and the line that answers it. A plain request body gets Forerun's own line.
// A line of an OpenAI Batch file is answered as the server answers its url, in a line of Batch output.
class BatchEntry {
 public:
  // If the request is bad, the entry is done at once. A line too damaged to tell its form is taken to have
  // that of the line before.
  BatchEntry(const JsonLines::Record& record, const server::Served& served, bool follows_batch_line);

  bool is_batch() const { return is_batch_; }
  // Each is to be started choices() times. Sequence `i` is choice `i % choices()` of request `i / choices()`.
  const std::vector<PreparedRequest>& requests() const { return answer_ ? answer_->prepared() : plain_; }
  int choices() const { return answer_ ? answer_->api_request().n : 1; }

  void add(int sequence, Update update);
  void refuse(const server::ApiError& api_error);

  std::size_t bytes() const { return bytes_; }  // of its updates so far
  bool is_done() const { return !output_.empty(); }
  const std::string& output() const { return output_; }  // with its newline
  const std::string& error() const { return error_; }    // empty unless it has failed

 private:
  void read_plain_body(const Json& body, const server::Served& served);
  void read_batch_line(Json line, const server::Served& served);
  void finish_plain(const Json& fields);
  void finish_batch(int status, std::string_view body, const Json& error);

  int line_;
  bool is_batch_;
  Json custom_id_;
  std::vector<PreparedRequest> plain_;
  std::unique_ptr<server::Answer> answer_;
  std::size_t bytes_ = 0;
  std::string output_;
  std::string error_;
};

}  // namespace forerun::cli
