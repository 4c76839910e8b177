#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "engine/engine_loop.h"
#include "io/json_lines.h"
#include "server/api/answer.h"

namespace forerun::cli {

// One request of an input file, and the line that answers it. A plain request body gets Forerun's own line.
// A line of an OpenAI Batch file is answered as the server answers its url, in a line of Batch output.
class BatchEntry {
 public:
  // An invalid request is done at once, with its error as the output. If the line is too damaged to show its
  // format, `follows_batch_line` decides.
  BatchEntry(const JsonLines::Record& record, const server::ServedModel& served, bool follows_batch_line);

  bool is_batch() const { return is_batch_; }

  // Starts the request. Each update goes to `observe`, and then into the output.
  void submit(EngineLoop& loop, std::function<void(const Update&)> observe);
  // Cancels the entry's sequences, and makes the error its output.
  void refuse(const server::ApiError& api_error);

  std::size_t held_bytes() const { return is_done() ? 0 : bytes_; }  // an unfinished answer's memory
  bool is_done() const { return !output_.empty(); }
  const std::string& output() const { return output_; }  // with its newline
  const std::string& error() const { return error_; }    // empty unless it has failed

 private:
  void read_plain_body(const Json& body, const server::ServedModel& served);
  void read_batch_line(Json line, const server::ServedModel& served);
  void read_api_body(decltype(&server::answer_chat) read, Json body, const server::ServedModel& served);
  void add(int sequence, Update update);
  void finish_plain(const Json& fields);
  void finish_batch(int status, std::string_view body, const Json& error);

  int line_;
  bool is_batch_;
  Json custom_id_;
  std::vector<PreparedRequest> plain_;
  std::unique_ptr<server::Answer> answer_;
  EngineLoop::Handle handle_;
  std::size_t bytes_ = 0;
  std::string output_;
  std::string error_;
};

}  // namespace forerun::cli
