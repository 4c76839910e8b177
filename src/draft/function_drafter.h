#pragma once

#include <exception>
#include <utility>

#include "backend/downloader.h"
#include "draft/drafter.h"
#include "forerun/drafts.h"

namespace forerun {

// Gets its drafts from the user's function, on the host. On a GPU it must wait for the previous round.
class FunctionDrafter final : public Drafter {
 public:
  FunctionDrafter(const Model& target, DraftFunction function);

  bool runs_on_host() const override { return true; }
  DraftWork propose(const Proposal& proposal) override;

  // The first exception that the function has thrown since the last call, or null.
  std::exception_ptr take_failure() { return std::exchange(failure_, nullptr); }

 private:
  void grow(DraftTree& tree, const Drafts& drafts) const;

  Backend& backend_;
  int vocabulary_;
  DraftFunction function_;
  Downloader seqs_;
  Downloader trees_;
  Downloader sequences_;
  Downloader text_;
  std::exception_ptr failure_;
};

}  // namespace forerun
