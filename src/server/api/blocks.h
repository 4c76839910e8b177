#pragma once

#include <optional>

#include "server/api/answer.h"

namespace forerun::server {

// What the Responses and Messages APIs share: one sequence, as blocks of text, reasoning or a call that open,
// grow and close in turn. The whole answer is built by the same steps as the stream.
class BlocksAnswer : public Answer {
 public:
  using Answer::Answer;

 protected:
  using Kind = ReplyPart::Kind;

  struct Block {
    Kind kind;
    int index;
    std::string name;  // of a call
    std::string text;  // so far; of a call, its arguments
  };

  virtual void open(const Block& block) = 0;
  virtual void grow(const Block& block, const std::string& text) = 0;
  virtual void close(const Block& block, bool is_cut) = 0;
  virtual void end(const Completion& completion) = 0;

  // What has come since the last call.
  std::vector<ScoredToken> take_tokens();

 private:
  void on_update(int sequence, Update update) override;

  std::optional<Block> block_;
  std::vector<ScoredToken> tokens_;
};

}  // namespace forerun::server
