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
  // A bad request is done at once. A line too damaged to show its format is assumed to have the previous
  // line's.
  BatchEntry(const JsonLines::Record& record, const server::Served& served, bool follows_batch_line);

  bool is_batch() const { return is_batch_; }

  // The entry then takes the loop's updates until it is done, and shows each to `observe` first.
  void submit(EngineLoop& loop, std::function<void(const Update&)> observe);
  // Cancels the entry's sequences, and makes the error its output.
  void refuse(const server::ApiError& api_error);

  std::size_t held_bytes() const { return is_done() ? 0 : bytes_; }  // by an unfinished answer
  bool is_done() const { return !output_.empty(); }
  const std::string& output() const { return output_; }  // with its newline
  const std::string& error() const { return error_; }    // empty unless it has failed

 private:
  void read_plain_body(const Json& body, const server::Served& served);
  void read_batch_line(Json line, const server::Served& served);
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
