#include "protocol/tree_json.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"

namespace forerun {

TreeChoices read_tree_choices(std::string_view json) {
  const Json listed = parse_json(json, "the tree");
  bool valid = listed.is_array();
  TreeChoices choices;
  for (const Json& path : listed) {
    valid = valid && path.is_array();
    choices.emplace_back();
    for (const Json& rank : path) {
      valid = valid && as_integer(rank);
      choices.back().push_back(as_integer(rank).value_or(0));
    }
  }
  if (!valid)
    fail("the tree is {}, but must be a list of lists of ranks, such as [[0], [1], [0, 0]]", quote(listed));
  return choices;
}

}  // namespace forerun
