#include "protocol/tree_json.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"
#include "io/request_json.h"

namespace forerun {

TreeChoices read_tree_choices(std::string_view json) {
  const Json listed = parse_json(json, "the tree");
  TreeChoices choices;
  for (const Json& path : listed) {
    if (const auto ranks = token_ids_of(path)) choices.push_back(*ranks);  // any list of whole numbers
  }
  if (!listed.is_array() || choices.size() != listed.size())
    fail("the tree is {}, but must be a list of lists of ranks, such as [[0], [1], [0, 0]]", quote(listed));
  return choices;
}

}  // namespace forerun
