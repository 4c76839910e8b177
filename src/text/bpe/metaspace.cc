#include "text/bpe/metaspace.h"

namespace forerun::bpe {

Metaspace::Metaspace(const Spec& spec) : marker(spec["replacement"].character()) {
  const bool legacy_prepend = spec["add_prefix_space"].flag(true);
  const Spec scheme = spec["prepend_scheme"];
  if (scheme ? scheme.text() == "never" : !legacy_prepend) {
    prepend = Prepend::kNever;
  } else if (!legacy_prepend) {
    scheme.refuse("that contradicts add_prefix_space, which is false");
  } else if (scheme && scheme.text() == "first") {
    prepend = Prepend::kFirst;
  } else if (scheme && scheme.text() != "always") {
    scheme.refuse("supported are always, first and never");
  }
}

}  // namespace forerun::bpe
