#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "text/automaton/expressions.h"
#include "text/reply/structure.h"

namespace forerun {

// Compiles the answers that a structure allows, except those with GBNF content, which XGrammar handles. If a
// schema cannot be enforced in full, a strict one throws Error, and any other adds to `notices`.
automaton::Expr compile_structure(const ReplyStructure& structure, automaton::Expressions& expressions,
                                  std::vector<std::string>& notices, const std::stop_token& stop);

}  // namespace forerun
