#pragma once

#include <optional>
#include <span>

#include "server/api/answer.h"

namespace forerun::server {

// What the Responses and Messages APIs share: one sequence, as blocks of text, reasoning or a call that open,
// grow and close in turn. The whole answer is built by the same steps as the stream.
class BlocksAnswer : public Answer {
 public:
  // Only with `keeps_tokens` does grow() get any.
  BlocksAnswer(ApiRequest api_request, const Served& served, const char* id_prefix, bool keeps_tokens = false)
      : Answer(std::move(api_request), served, id_prefix), keeps_tokens_(keeps_tokens) {}

  bool keeps_tokens() const override { return keeps_tokens_; }

 protected:
  using Kind = ReplyPart::Kind;

  struct Block {
    Kind kind;
    int index;
    std::string name;  // of a call
    std::string text;  // so far; of a call, its arguments
  };

  virtual void open(const Block& block) = 0;
  // Content comes with the tokens that spell it.
  virtual void grow(const Block& block, const std::string& text, std::span<const ScoredToken> tokens) = 0;
  virtual void close(const Block& block, bool is_cut) = 0;
  virtual void end(const Completion& completion) = 0;

  // If a block is open.
  void close_last(bool is_cut);

 private:
  void on_update(int sequence, Update update) override;

  bool keeps_tokens_;
  std::optional<Block> block_;
  std::vector<ScoredToken> tokens_;
};

}  // namespace forerun::server
