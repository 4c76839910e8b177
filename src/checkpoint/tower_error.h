#pragma once

#include "base/option_error.h"

namespace forerun {

// A vision tower's settings or tensors cannot be used. The model may still run without images.
struct TowerError : OptionError<> {
  using OptionError::OptionError;
};

// Calls load(), and turns its Error into a TowerError.
auto for_tower(auto load) {
  try {
    return load();
  } catch (const Error& error) {
    throw TowerError(OptionText::of(error));
  }
}

}  // namespace forerun
