#include "text/either_constraint.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

namespace forerun {
namespace {

class EitherConstraint final : public Constraint {
 public:
  EitherConstraint(std::unique_ptr<Constraint> first, std::unique_ptr<Constraint> second)
      : members_{{{std::move(first)}, {std::move(second)}}} {}

  bool accept(Token token) override {
    bool is_taken = false;
    for (Member& member : members_) {
      if (member.length != length_ || !member.constraint->accept(token)) continue;
      ++member.length;
      is_taken = true;
    }
    length_ += is_taken;
    return is_taken;
  }

  void rollback() override {
    --length_;
    for (Member& member : members_) {
      if (member.length > length_) member.constraint->rollback();
      member.length = std::min(member.length, length_);
    }
  }

  void fill_mask(std::span<std::uint32_t> mask) override {
    const auto& [first, second] = members_;
    if (first.length != second.length)
      return (first.length == length_ ? first : second).constraint->fill_mask(mask);
    std::vector<std::uint32_t> other(mask.begin(), mask.end());
    first.constraint->fill_mask(mask);
    second.constraint->fill_mask(other);
    std::ranges::transform(mask, other, mask.begin(), std::bit_or());
  }

  bool is_closed() override {
    return std::ranges::all_of(members_, [&](const Member& member) {
      return member.length != length_ || member.constraint->is_closed();
    });
  }

 private:
  struct Member {
    std::unique_ptr<Constraint> constraint;
    int length = 0;  // the tokens that it has accepted; fewer than length_ once it has refused one
  };

  std::array<Member, 2> members_;
  int length_ = 0;
};

}  // namespace

std::unique_ptr<Constraint> either_constraint(std::unique_ptr<Constraint> first,
                                              std::unique_ptr<Constraint> second) {
  return std::make_unique<EitherConstraint>(std::move(first), std::move(second));
}

}  // namespace forerun
