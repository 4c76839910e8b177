#pragma once

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <array>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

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

// As in vLLM, 8k is 8,000, 8K is 8,192 and 25.6k is 25,600; m and M are their squares.
inline std::string to_plain_count(std::string& text) {
  constexpr std::string_view kSuffixes = "kKmM";
  constexpr std::array kFactors{1e3, 1024.0, 1e6, 1024.0 * 1024};
  if (const std::size_t suffix = text.empty() ? std::string::npos : kSuffixes.find(text.back());
      suffix != std::string::npos) {
    const char* last = &text.back();
    double number = 0;
    const auto [end, error] = std::from_chars(text.data(), last, number, std::chars_format::fixed);
    if (error == std::errc() && end == last) text = fmt::format("{:.0f}", number * kFactors[suffix]);
  }
  return to_plain_decimal<int>(text);
}

// Applies to the flags added so far. By itself, CLI11 reads 010 as octal and lets 64 bits overflow. The only
// unsigned flag is a seed, whose negative values wrap around as they do in a request.
inline void make_integer_flags_decimal(CLI::App& app) {
  const auto to_seed = [](std::string& text) {
    return text.starts_with('-') ? to_plain_decimal<std::int64_t, std::uint64_t>(text)
                                 : to_plain_decimal<std::uint64_t>(text);
  };
  for (CLI::App* command : app.get_subcommands([](CLI::App*) { return true; })) {
    for (CLI::Option* option : command->get_options()) {
      const std::string type = option->get_type_name();
      if (type == "INT") option->transform(CLI::Validator(to_plain_count, ""));
      if (type == "UINT") option->transform(CLI::Validator(to_seed, ""));
    }
  }
}

}  // namespace forerun::cli
