#include "server/api/blocks.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace forerun::server {

std::vector<ScoredToken> BlocksAnswer::take_tokens() { return std::exchange(tokens_, {}); }

void BlocksAnswer::on_update(int /*sequence*/, Update update) {
  std::ranges::move(update.tokens, std::back_inserter(tokens_));
  for (const auto& [kind, text] : update.parts) {
    if (!block_ || kind == Kind::kCall || (kind != Kind::kArguments && kind != block_->kind)) {
      if (block_) close(*block_, false);
      block_ = {kind, block_ ? block_->index + 1 : 0, kind == Kind::kCall ? text : ""};
      open(*block_);
    }
    if (kind == Kind::kCall || !block_) continue;
    block_->text += text;
    grow(*block_, text);
  }
  if (!update.completion) return;
  if (block_)
    close(*block_,
          update.completion->finish_reason == FinishReason::kLength || update.completion->ends_inside_call);
  end(*update.completion);
}

}  // namespace forerun::server
