#pragma once

#include <optional>

#include "base/notices.h"
#include "forerun/engine.h"
#include "io/link_rules.h"

namespace forerun {

constexpr int kMaxPrefillChunk = 1 << 16;

void check_range(const char* flag, std::optional<int> value, int least, int most);

// Refuses options that are wrong on any machine, before anything is downloaded or loaded.
void check_options(const EngineOptions& options);
LinkRules link_rules_of(const EngineOptions& options);
void check_max_model_len(const EngineOptions& options, int model_length);

// What a model of that task does, for a message: "embeds texts".
const char* describe(Task task);

// options.on_notice, or a function that does nothing.
Notify notifier_of(const EngineOptions& options);

// Whether --draft is a path or a hub id, and not a keyword such as "lookup".
bool names_drafter_files(const std::string& draft);

// False if a draft function or --draft-tokens 0 overrides --draft.
inline bool loads_drafter(const EngineOptions& options) {
  return !options.draft_function && options.draft_tokens != 0;
}

}  // namespace forerun
