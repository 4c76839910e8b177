#include "cli/command_line.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <optional>
#include <sstream>
#include <utility>

#include "cli/foreign_flags.h"
#include "cli/log.h"

namespace forerun::cli {
namespace {

template <class... Args>
[[noreturn]] void refuse_line(fmt::format_string<Args...> message, Args&&... args) {
  throw CLI::ValidationError(fmt::format(message, std::forward<Args>(args)...));
}

// A negative number is not one, nor is a prompt that starts with a dash and has a space.
bool is_flag(const std::string& word) {
  const std::size_t dashes = word.find_first_not_of('-');
  return (dashes == 1 || dashes == 2) && std::isalpha(static_cast<unsigned char>(word[dashes])) != 0 &&
         word.find_first_of(" \n") >= word.find('=');
}

// Reads a subcommand's words, and writes them again in Forerun's own flags.
class Rewriter {
 public:
  Rewriter(CLI::App& command, std::deque<std::string> words) : command_(command), words_(std::move(words)) {}

  // Each value follows its own flag, and the positional arguments follow "--".
  std::vector<std::string> rewrite() {
    while (!words_.empty() && words_.front() != "--") {
      const std::string word = take_word();
      is_flag(word) ? read_flag(word) : positionals_.push_back(word);
    }
    if (!words_.empty()) positionals_.insert(positionals_.end(), words_.begin() + 1, words_.end());
    place_model();
    std::vector<std::string> words{command_.get_name()};
    for (const Setting& setting : settings_) {
      words.push_back(setting.flag);
      if (!setting.value) continue;
      words.push_back(*setting.value);
      setting.option->allow_extra_args(false);
    }
    if (!positionals_.empty()) words.emplace_back("--");
    words.insert(words.end(), positionals_.begin(), positionals_.end());
    return words;
  }

 private:
  struct Setting {
    std::string typed;  // the flag as the user wrote it
    std::string flag;
    CLI::Option* option;
    std::optional<std::string> value;
    bool may_be_model = false;  // a later word of a list
  };

  std::string take_word() {
    std::string word = std::move(words_.front());
    words_.pop_front();
    return word;
  }

  bool has_plain_word() const {
    return !words_.empty() && words_.front() != "--" && !is_flag(words_.front());
  }

  // A value may start with one dash, as a key may.
  std::string take_value(const std::string& name) {
    if (words_.empty() || (words_.front().starts_with("--") && !has_plain_word()))
      refuse_line("{} needs a value", name);
    return take_word();
  }

  void read_flag(const std::string& word) {
    const std::size_t equals = word.find('=');
    std::string name = word.substr(0, equals);
    std::ranges::replace(name, '_', '-');
    std::optional<std::string> value;
    if (equals != std::string::npos) value = word.substr(equals + 1);
    if (name == "-h" && (value || has_plain_word())) refuse_line("-h is --help, which takes no value");
    // vLLM also takes a JSON flag key by key, as --flag.key value.
    if (const std::size_t dot = name.find('.'); dot != std::string::npos) {
      name.erase(dot);
      if (name == "-sc" || command_.get_option_no_throw(name) != nullptr)
        refuse_line("{} takes one JSON object, and no keys after a dot", name);
    }
    if (const ForeignFlag* foreign = find_foreign_flag(name)) {
      const bool has_switch = !words_.empty() && is_switch(words_.front());
      if (!value && (foreign->takes == ForeignFlag::Takes::kValue ||
                     (foreign->takes == ForeignFlag::Takes::kSwitch && has_switch)))
        value = take_value(name);
      if (const ForeignFlag* row = find_foreign_flag(name, value.value_or("")))
        return apply(*row, name, value);
    }
    read_own_flag(name, value);
  }

  static bool is_switch(const std::string& word) {
    return std::ranges::count(std::array{"on", "off", "auto", "true", "false", "1", "0"}, word) > 0;
  }

  CLI::Option* option_named(const std::string& flag, const std::string& typed) const {
    CLI::Option* option = command_.get_option_no_throw(flag);
    if (option == nullptr) refuse_line("forerun {} has no flag {}", command_.get_name(), typed);
    return option;
  }

  void read_own_flag(const std::string& name, const std::optional<std::string>& value) {
    CLI::Option* option = option_named(name, name);
    if (option->get_items_expected_max() == 0) {
      const bool keeps_value = value && option != command_.get_help_ptr();  // vLLM has --help=all
      return settings_.push_back({name, keeps_value ? name + "=" + *value : name, option});
    }
    set({name, name, option, value ? *value : take_value(name)});
    while (!value && option->get_allow_extra_args() && has_plain_word())
      set({name, name, option, take_word(), true});
  }

  // Of a flag that is repeated, the last value counts, as in vLLM and llama.cpp.
  void set(Setting setting) {
    const auto earlier = std::ranges::find(settings_, setting.option, &Setting::option);
    if (earlier == settings_.end() || setting.option->get_items_expected_max() > 1)
      return settings_.push_back(std::move(setting));
    if (earlier->typed != setting.typed && earlier->value != setting.value)
      refuse_line("{} and {} both set {}, to different values; give one", earlier->typed, setting.typed,
                  setting.flag);
    *earlier = std::move(setting);
  }

  void apply(const ForeignFlag& row, const std::string& name, std::optional<std::string> value) {
    using enum ForeignFlag::Action;
    const std::string typed = value ? fmt::format("{} {:.60}", name, *value) : name;
    if (row.action == kAccept) return;
    if (row.action == kNote) return print_notice(fmt::format("{} has no effect: {}", typed, row.text));
    if (row.action == kRefuse) refuse_line("{} is not supported; {}", typed, row.text);
    if (value && row.takes == ForeignFlag::Takes::kNothing) refuse_line("{} takes no value", name);

    const std::size_t equals = row.text.find('=');
    const std::string target(row.text.substr(0, equals));
    if (equals != std::string_view::npos) value = row.text.substr(equals + 1);
    const std::string text = value.value_or("");
    if (row.action == kSetEnv) {
      ::setenv(target.c_str(), text.c_str(), 1);
    } else if (row.action == kRenameEach) {
      std::istringstream parts(text);
      for (std::string part; std::getline(parts, part, ',');) rename(name, target, part);
    } else if (row.action == kGguf && text.find(':') == std::string::npos) {
      rename(name, target, text + ":Q4_K_M");
    } else {
      rename(name, target, value);
    }
  }

  void rename(const std::string& typed, const std::string& target, const std::optional<std::string>& value) {
    if (target == "MODEL") {
      model_ = value;
    } else if (target == "REVISION") {
      revision_ = value;
    } else {
      set({typed, target, option_named(target, typed), value});
    }
  }

  // Nothing marks the end of a list, so MODEL is the word in one that exists as a path, or else has a slash.
  void take_model_from_list() {
    const auto exists = [](const std::string& word) {
      std::error_code error;
      return std::filesystem::exists(word, error);
    };
    const auto looks_like_model = [](const std::string& word) {
      return (word.find('/') != std::string::npos && word.find("://") == std::string::npos) ||
             word.ends_with(".gguf");
    };
    for (const auto fits : {+exists, +looks_like_model}) {
      const auto is_model = [&](const Setting& each) {
        return each.may_be_model && fits(each.value.value_or(""));
      };
      const auto found = std::ranges::find_if(settings_, is_model);
      if (found == settings_.end()) continue;
      const auto is_rival = [&](const Setting& each) { return is_model(each) && each.value != found->value; };
      if (std::ranges::any_of(settings_, is_rival))
        refuse_line("MODEL cannot be told from the values of {}; put it before the flags", found->typed);
      // The same word may be a served name too, but is never left among the keys.
      const auto key = std::ranges::find_if(
          settings_, [&](const Setting& each) { return is_model(each) && each.flag == "--api-key"; });
      model_ = found->value;
      settings_.erase(key != settings_.end() ? key : found);
      return;
    }
  }

  void place_model() {
    if (!model_ && positionals_.empty()) take_model_from_list();
    if (model_) positionals_.insert(positionals_.begin(), *model_);
    if (positionals_.empty()) return;
    std::string& model = positionals_.front();
    for (const Setting& setting : settings_) {
      if (setting.may_be_model && setting.flag == "--api-key" && setting.value == model)
        refuse_line("MODEL is also among the words after --api-key; give it once, before the flags");
    }
    if (std::error_code error; revision_ && !std::filesystem::exists(model, error)) model += "@" + *revision_;
  }

  CLI::App& command_;
  std::deque<std::string> words_;  // not yet read
  std::vector<Setting> settings_;
  std::vector<std::string> positionals_;
  std::optional<std::string> model_;  // if it is not among the positional arguments
  std::optional<std::string> revision_;
};

CLI::App* command_named(CLI::App& app, const std::string& name) {
  const auto found = app.get_subcommands([&](CLI::App* command) { return command->get_name() == name; });
  return found.empty() ? nullptr : found.front();
}

}  // namespace

void parse_command_line(CLI::App& app, const std::vector<std::string>& words) {
  std::vector<std::string> rewritten = words;
  if (CLI::App* command = words.empty() ? nullptr : command_named(app, words[0])) {
    rewritten = Rewriter(*command, {words.begin() + 1, words.end()}).rewrite();
  } else {
    // CLI11 would print the help or the version, and succeed, whatever stood beside them.
    for (const std::string& word : words) {
      if (word != "-h" && word != "--help" && word != "--version" && command_named(app, word) == nullptr)
        refuse_line("{} is not a command; start with run, serve, bench, inspect or train", word);
    }
  }
  std::ranges::reverse(rewritten);  // as CLI11 wants them
  app.parse(rewritten);
}

}  // namespace forerun::cli
