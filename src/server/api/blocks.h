#pragma once

#include <optional>
#include <span>

#include "server/api/answer.h"

namespace forerun::server {

// The base of the Responses and Messages APIs: one sequence, as blocks of text, reasoning or tool calls that
// open, grow and close one after another. A non-streamed answer is built by the same steps as a stream.
class BlocksAnswer : public Answer {
 public:
  // grow() receives tokens only with `keeps_tokens`.
  BlocksAnswer(ApiRequest api_request, const ServedModel& served, const char* id_prefix,
               bool keeps_tokens = false)
      : Answer(std::move(api_request), served, id_prefix), keeps_tokens_(keeps_tokens) {}

  bool keeps_tokens() const override { return keeps_tokens_; }

 protected:
  using Kind = ReplyPart::Kind;

  struct Block {
    Kind kind;
    int index;
    std::string name;  // of a tool call
    std::string text;  // so far; a tool call's arguments
    std::string id;    // of a tool call, if the chat template needs a certain form
  };

  virtual void open(const Block& block) = 0;
  // `tokens` are those that spell `text`, in a content block.
  virtual void grow(const Block& block, const std::string& text, std::span<const ScoredToken> tokens) = 0;
  virtual void close(const Block& block, bool is_cut) = 0;
  virtual void end(const Completion& completion) = 0;

  // Closes the open block, if there is one.
  void close_last(bool is_cut);

 private:
  void on_update(int sequence, Update update) override;

  bool keeps_tokens_;
  std::optional<Block> block_;
  std::vector<ScoredToken> tokens_;
};

}  // namespace forerun::server
