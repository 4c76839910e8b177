#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "text/automaton/expressions.h"
#include "text/reply/structure.h"

namespace forerun {

// The answers that a structure allows, but for those whose content has a GBNF grammar. A strict schema that
// cannot be enforced in full is an error, and any other adds to `notices`.
automaton::Expr compile_structure(const ReplyStructure& structure, automaton::Expressions& expressions,
                                  std::vector<std::string>& notices, const std::stop_token& stop);

}  // namespace forerun
