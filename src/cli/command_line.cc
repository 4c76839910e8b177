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
#include "cli/integer_flags.h"
#include "cli/log.h"

namespace forerun::cli {
namespace {

template <class... Args>
[[noreturn]] void refuse_line(fmt::format_string<Args...> message, Args&&... args) {
  throw CLI::ValidationError(fmt::format(message, std::forward<Args>(args)...));
}

// A flag is one or two dashes and a letter, with no space before its "=". So -1 and "-a b" are not flags.
bool is_flag(const std::string& word) {
  const std::size_t dashes = word.find_first_not_of('-');
  return (dashes == 1 || dashes == 2) && std::isalpha(static_cast<unsigned char>(word[dashes])) != 0 &&
         word.find_first_of(" \n") >= word.find('=');
}

bool is_number(const std::string& word) {
  return !word.empty() && word.find_first_not_of("0123456789") == std::string::npos;
}

bool is_path(const std::string& word) {
  std::error_code error;
  return std::filesystem::exists(word, error);
}

// Word processors turn a flag's dashes into longer ones. Such a word, or ---raw, must not become the prompt.
void refuse_mistyped_flag(const std::string& word) {
  constexpr std::array<std::string_view, 8> kDashes{"-",      "\u2010", "\u2011", "\u2012",
                                                    "\u2013", "\u2014", "\u2015", "\u2212"};
  std::string_view name = word;
  for (;;) {
    const auto* dash = std::ranges::find_if(kDashes, [&](auto each) { return name.starts_with(each); });
    if (dash == kDashes.end()) break;
    name.remove_prefix(dash->size());
  }
  if (name.size() == word.size() || !is_flag(fmt::format("--{}", name))) return;
  refuse_line("{} has the wrong dashes for a flag; type --{}, or put -- before it if it is the prompt",
              word.substr(0, word.find('=')), name.substr(0, name.find('=')));
}

std::string lowered_to(int most, const std::string& typed, const std::string& value) {
  std::string count = value;
  if (!to_plain_count(count).empty() || std::stoi(count) <= most) return value;
  print_notice(fmt::format("{} is lowered to {}, the most that Forerun takes", typed, most));
  return std::to_string(most);
}

// Rewrites a subcommand's arguments in terms of Forerun's own flags.
class Rewriter {
 public:
  Rewriter(CLI::App& command, std::deque<std::string> words) : command_(command), words_(std::move(words)) {}

  // In the result, every value has a flag before it, and the positional arguments follow "--".
  std::vector<std::string> rewrite() {
    while (!words_.empty() && words_.front() != "--") {
      const std::string word = take_word();
      if (is_flag(word)) {
        read_flag(word);
      } else {
        refuse_mistyped_flag(word);
        positionals_.push_back(word);
      }
    }
    if (!words_.empty()) positionals_.insert(positionals_.end(), words_.begin() + 1, words_.end());
    place_model();
    refuse_extra_words();
    apply_penalty_window();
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
    bool may_be_model = false;  // the second or a later value of a list flag, which may really be MODEL
  };

  std::string take_word() {
    std::string word = std::move(words_.front());
    words_.pop_front();
    return word;
  }

  bool has_plain_word() const {
    return !words_.empty() && words_.front() != "--" && !is_flag(words_.front());
  }

  // A value, such as an API key, may start with one dash.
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
    if (name.find('.') != std::string::npos) name = without_json_key(name);
    if (name == "--draft") {
      if (!value) value = take_value(name);
      // In llama.cpp, --draft N is the number of drafts.
      if (is_number(*value) && !is_path(*value)) name = "--draft-max";
    }
    if (const ForeignFlag* foreign = find_foreign_flag(name)) {
      if (!value) value = take_foreign_value(foreign->takes, name);
      if (const ForeignFlag* row = find_foreign_flag(name, value.value_or("")))
        return apply(*row, name, value);
    }
    read_own_flag(name, value);
  }

  // vLLM also takes a JSON flag key by key, as --flag.key value.
  std::string without_json_key(const std::string& typed) const {
    std::string name = typed.substr(0, typed.find('.'));
    if (name == "-sc" || name == "--speculative-config" || name == "--override-generation-config")
      refuse_line("{} takes one JSON object, and no keys after a dot", name);
    const ForeignFlag* foreign = find_foreign_flag(name);
    if (foreign == nullptr ||
        (foreign->takes != ForeignFlag::ValueKind::kJson && foreign->action != ForeignFlag::Action::kRefuse))
      refuse_line("forerun {} has no flag {}", command_.get_name(), typed);
    return name;
  }

  std::optional<std::string> take_foreign_value(ForeignFlag::ValueKind takes, const std::string& name) {
    using enum ForeignFlag::ValueKind;
    if (takes == kNothing || (takes == kSwitch && (words_.empty() || !is_switch(words_.front()))))
      return std::nullopt;
    std::string value = take_value(name);
    while (takes == kNumbers && !words_.empty() && is_number(words_.front())) value += ' ' + take_word();
    return value;
  }

  static bool is_switch(const std::string& word) {
    return std::ranges::count(std::array{"on", "off", "auto", "true", "false", "True", "False", "1", "0"},
                              word) > 0;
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

  // The last value of a repeated flag wins, as in vLLM and llama.cpp.
  void set(Setting setting) {
    const auto earlier = std::ranges::find(settings_, setting.option, &Setting::option);
    if (earlier == settings_.end() || setting.option->get_items_expected_max() > 1)
      return settings_.push_back(std::move(setting));
    // llama.cpp would apply both adapters, so dropping the first would change the output silently.
    if (setting.flag == "--lora" && earlier->value != setting.value)
      refuse_line("--lora is given twice, but Forerun runs one adapter; give one, or merge them with PEFT");
    if (earlier->typed != setting.typed && earlier->value != setting.value)
      refuse_line("{} and {} both set {}, to different values; give one", earlier->typed, setting.typed,
                  setting.flag);
    *earlier = std::move(setting);
  }

  void apply(const ForeignFlag& row, const std::string& name, std::optional<std::string> value) {
    using enum ForeignFlag::Action;
    const std::string typed = value ? fmt::format("{} {:.60}", name, *value) : name;
    if (value && row.takes == ForeignFlag::ValueKind::kNothing && !is_switch(*value))
      refuse_line("{} takes no value", name);
    if (row.action == kAccept) return;
    if (row.action == kNote) return print_notice(fmt::format("{} has no effect: {}", typed, row.text));
    if (row.action == kRefuse) refuse_line("{} is not supported; {}", typed, row.text);
    if (value && row.takes == ForeignFlag::ValueKind::kNothing) refuse_line("{} takes no value", name);

    const std::size_t equals = row.text.find('=');
    const std::string target(row.text.substr(0, equals));
    if (equals != std::string_view::npos) value = row.text.substr(equals + 1);
    if (value && row.most > 0) value = lowered_to(row.most, typed, *value);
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
    } else if (target == "PENALTY_WINDOW") {
      penalty_window_ = value;
    } else {
      set({typed, target, option_named(target, typed), value});
    }
  }

  // llama.cpp's penalties count the last N tokens: none for 0, and all for -1. Forerun's have no window.
  void apply_penalty_window() {
    const std::string window = penalty_window_.value_or("-1");
    if (window == "-1") return;
    if (!is_number(window)) refuse_line("--repeat-last-n is {:.60}, but must be -1 or a count", window);
    for (const auto& [flag, off] :
         {std::pair{"--repetition-penalty", 1}, {"--presence-penalty", 0}, {"--frequency-penalty", 0}}) {
      CLI::Option* option = option_named(flag, "--repeat-last-n");
      const auto given = std::ranges::find(settings_, option, &Setting::option);
      if (window == "0") {
        if (given != settings_.end()) settings_.erase(given);
        set({flag, flag, option, std::to_string(off)});
      } else if (given != settings_.end() && std::strtod(given->value.value_or("").c_str(), nullptr) != off) {
        refuse_line(
            "--repeat-last-n {} is not supported beside {}; give -1, since a penalty has no window here",
            window, given->typed);
      }
    }
    if (window != "0")
      print_notice(fmt::format("--repeat-last-n {} has no effect: a penalty has no window here", window));
  }

  void refuse_extra_words() const {
    const std::size_t most =
        command_.get_options([](const CLI::Option* option) { return option->get_positional(); }).size();
    if (positionals_.size() <= most) return;
    refuse_line(
        "the word {:.60} was not expected; {}", positionals_[most],
        most > 1 ? "put a prompt of several words in quotes" : "leave it out, or put its flag before it");
  }

  // In `--api-key a b MODEL`, the list swallows MODEL. This takes it back: it is the word that exists as a
  // path or, if none does, the one that looks like a hub id or a GGUF file.
  void take_model_from_list() {
    const auto looks_like_model = [](const std::string& word) {
      return (word.find('/') != std::string::npos && word.find("://") == std::string::npos) ||
             word.ends_with(".gguf");
    };
    for (const auto fits : {&is_path, +looks_like_model}) {
      const auto is_model = [&](const Setting& each) {
        return each.may_be_model && fits(each.value.value_or(""));
      };
      const auto found = std::ranges::find_if(settings_, is_model);
      if (found == settings_.end()) continue;
      const auto is_rival = [&](const Setting& each) { return is_model(each) && each.value != found->value; };
      if (std::ranges::any_of(settings_, is_rival))
        refuse_line("MODEL cannot be told from the values of {}; put it before the flags", found->typed);
      // If the word is in several lists, remove it from the API keys, where it would be a guessable key.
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
    if (revision_ && !is_path(model)) model += "@" + *revision_;
  }

  CLI::App& command_;
  std::deque<std::string> words_;  // not yet read
  std::vector<Setting> settings_;
  std::vector<std::string> positionals_;
  std::optional<std::string> model_;  // if it is not among the positional arguments
  std::optional<std::string> revision_;
  std::optional<std::string> penalty_window_;  // of --repeat-last-n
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
