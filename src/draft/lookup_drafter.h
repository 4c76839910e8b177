#pragma once

#include "draft/drafter.h"

namespace forerun {

// Prompt lookup (n-gram drafting): drafts what followed the text's last tokens where they occurred before.
class LookupDrafter final : public Drafter {
 public:
  explicit LookupDrafter(Backend& backend) : backend_(backend) {}

  DraftWork propose(const Proposal& proposal) override {
    backend_.enqueue(LookupOp{proposal.sequences, proposal.seqs, proposal.trees, proposal.control});
    return {};
  }

 private:
  Backend& backend_;
};

}  // namespace forerun
