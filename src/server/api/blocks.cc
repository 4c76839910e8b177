#include "server/api/blocks.h"

#include <utility>

namespace forerun::server {

void BlocksAnswer::close_last(bool is_cut) {
  if (block_) close(*block_, is_cut);
  block_.reset();
}

void BlocksAnswer::on_update(int /*sequence*/, Update update) {
  if (keeps_tokens_) std::ranges::move(update.tokens, std::back_inserter(tokens_));
  auto id = update.call_ids.begin();
  for (std::size_t i = 0; i < update.parts.size(); ++i) {
    const auto& [kind, text] = update.parts[i];
    if (!block_ || kind == Kind::kCall || (kind != Kind::kArguments && kind != block_->kind)) {
      if (block_) close(*block_, false);
      block_ = {kind, block_ ? block_->index + 1 : 0, kind == Kind::kCall ? text : ""};
      if (kind == Kind::kCall && id != update.call_ids.end()) block_->id = *id++;
      open(*block_);
    }
    if (kind == Kind::kCall || !block_) continue;
    block_->text += text;
    std::vector<ScoredToken> tokens;
    if (keeps_tokens_) {
      for (const int index : update.part_tokens[i]) tokens.push_back(std::move(tokens_[index]));
    }
    grow(*block_, text, tokens);
  }
  if (!update.completion) return;
  close_last(update.completion->finish_reason == FinishReason::kLength ||
             update.completion->ends_inside_call);
  end(*update.completion);
}

}  // namespace forerun::server
