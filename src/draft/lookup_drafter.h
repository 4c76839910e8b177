#pragma once

#include "draft/drafter.h"

namespace forerun {

// Guesses that the text goes on as it did where its last tokens stood before, in the prompt or the output.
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
