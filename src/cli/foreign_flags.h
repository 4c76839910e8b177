#pragma once

#include <optional>
#include <string_view>

namespace forerun::cli {

// What Forerun does with a flag of `vllm serve` or `llama-server`.
struct ForeignFlag {
  enum class ValueKind {
    kNothing,
    kValue,
    kSwitch,   // on, off or auto, which may be left out
    kJson,     // a value, which vLLM also takes key by key, as --flag.key value
    kNumbers,  // one or more
  };
  enum class Action {
    // `text` is Forerun's flag, or a pseudo-flag in capitals that command_line.cc handles. If it ends in
    // "=value", that value replaces the user's.
    kRename,
    kRenameEach,  // like kRename, for each item of a comma-separated list
    kGguf,        // like kRename, for a hub id with llama.cpp's default quantisation
    kSetEnv,      // `text` is an environment variable, and may end in "=value" too
    kAccept,      // the flag has no effect in Forerun
    kNote,        // the flag is accepted, and `text` says what happens instead
    kRefuse,      // `text` says what to use
  };

  std::string_view names;  // separated by spaces, as are `values`
  ValueKind takes;
  std::string_view values;  // the values that this row applies to; empty for all
  Action action;
  std::string_view text;
  int most = 0;  // if it is set, kRename lowers a larger count to it
};

// The first row that matches the flag, and `value` if given. Null for Forerun's own and unknown flags.
const ForeignFlag* find_foreign_flag(std::string_view name, std::optional<std::string_view> value = {});

}  // namespace forerun::cli
