#pragma once

#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdint>
#include <string>

namespace forerun::cli {

// Rewrites `text` as a `Target` without leading zeros. Returns what is wrong with it, or nothing.
template <class Parsed, class Target = Parsed>
std::string to_plain_decimal(std::string& text) {
  Parsed value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc::result_out_of_range) return text + " is out of range";
  if (error != std::errc() || end != text.data() + text.size())
    return text + " is not a whole decimal number";
  text = std::to_string(static_cast<Target>(value));
  return "";
}

// Covers the flags that the subcommands have so far. By itself, CLI11 reads 010 as octal and lets 64 bits
// overflow. An unsigned flag is a seed, and a negative one wraps around as it does in a request.
inline void make_integer_flags_decimal(CLI::App& app) {
  const auto to_seed = [](std::string& text) {
    return text.starts_with('-') ? to_plain_decimal<std::int64_t, std::uint64_t>(text)
                                 : to_plain_decimal<std::uint64_t>(text);
  };
  for (CLI::App* command : app.get_subcommands([](CLI::App*) { return true; })) {
    for (CLI::Option* option : command->get_options()) {
      const std::string type = option->get_type_name();
      if (type == "INT") option->transform(CLI::Validator(to_plain_decimal<int>, ""));
      if (type == "UINT") option->transform(CLI::Validator(to_seed, ""));
    }
  }
}

}  // namespace forerun::cli
