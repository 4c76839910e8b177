#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "cli/line_editor.h"
#include "cli/log.h"
#include "cli/piped_text.h"
#include "cli/run.h"
#include "cli/terminal.h"
#include "engine/engine_loop.h"
#include "io/blanks.h"
#include "io/files.h"
#include "load/options.h"
#include "protocol/answer_json.h"
#include "text/utf8.h"

namespace forerun::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

// A chat's history and sampling settings, with the engine that answers it.
class Conversation {
 public:
  explicit Conversation(const RunOptions& options) : options_(options), loop_(options.engine) {
    SamplingParams defaults = info().default_sampling;
    if (!info().samples_by_default && !options.sampling.ask_for_sampling()) defaults.temperature = 0;
    sampling_ = options.sampling.over(defaults);
    for (const std::string& path : options.images) images_.push_back(read_file(path));
  }

  const EngineInfo& info() const { return loop_.engine().info(); }
  bool has_history() const { return !options_.raw && !messages_.empty(); }
  void clear() {
    messages_.clear();
    images_.clear();
  }

  void answer(const std::string& text) {
    if (!is_valid_utf8(text)) fail("the prompt is not valid UTF-8; convert it, with iconv for example");
    Json messages = messages_;
    Json content = text;
    if (messages.empty() && !images_.empty()) {
      content = Json(images_.size(), Json{{"type", "image"}});
      content.push_back({{"type", "text"}, {"text", text}});
    }
    messages.push_back({{"role", "user"}, {"content", std::move(content)}});
    Request request = options_.raw ? Request{text, sampling_} : Request{Chat{messages.dump()}, sampling_};
    request.images = images_;
    messages.push_back(stream(request));
    messages_ = std::move(messages);
  }

 private:
  // Prints the answer as it arrives, until it ends or Ctrl-C cancels it. Returns it as an assistant message.
  Json stream(const Request& request) {
    Json message{{"role", "assistant"}, {"content", ""}};
    is_thinking_ = false;
    std::optional<Completion> completion;
    const EngineLoop::Handle handle =
        loop_.submit({{loop_.engine().prepare(request), 0}}, [&](int, Update update) {
          show(update);
          for (const auto& [kind, text] : update.parts) add_text(message, kind, text);
          completion = std::move(update.completion);
        });
    while (!completion && interrupted == 0) loop_.pump();
    emit("\n");
    if (completion) summarize(*completion);
    return message;
  }

  // Prints reasoning between <think> tags, whichever markers the model uses.
  void show(const Update& update) {
    std::size_t drafted = options_.show_drafts ? update.drafted_part_bytes : 0;
    for (const auto& [kind, text] : update.parts) {
      const bool was_thinking = std::exchange(is_thinking_, kind == ReplyPart::Kind::kReasoning);
      if (is_thinking_ != was_thinking) emit(is_thinking_ ? "<think>\n" : "\n</think>\n\n");
      const std::size_t green = std::min(drafted, text.size());
      if (green > 0) emit("\x1b[32m" + text.substr(0, green) + "\x1b[0m");
      emit(text.substr(green));
      drafted -= green;
    }
  }

  void summarize(const Completion& completion) const {
    if (completion.finish_reason == FinishReason::kError) throw Error(completion.error);
    const auto tokens = static_cast<double>(completion.token_ids.size());
    const Stats& stats = completion.stats;
    if (completion.finish_reason == FinishReason::kLength &&
        sampling_.max_tokens != std::ssize(completion.token_ids)) {
      print_notice(
          fmt::format("the answer is cut, since the context of {} tokens is full", info().max_model_len));
    }
    const double rate = tokens > 1 ? (tokens - 1) / stats.decode_seconds : 1 / stats.prefill_seconds;
    write_log(fmt::format("{:.1f} tokens/s, {:.2f} tokens per round, drafter: {} ({} tokens on {})\n", rate,
                          tokens / stats.rounds, info().drafter, tokens, info().hardware));
  }

  const RunOptions& options_;
  EngineLoop loop_;
  SamplingParams sampling_;
  std::vector<std::string> images_;  // the files of the first message
  Json messages_ = Json::array();
  bool is_thinking_ = false;
};

// A command is one line that starts with a slash and a plain word. A path or a code comment is a message.
bool is_command(std::string_view text) {
  if (!text.starts_with('/') || text.find('\n') != std::string_view::npos) return false;
  return std::ranges::all_of(text.substr(0, text.find(' ')).substr(1),
                             [](unsigned char letter) { return std::isalpha(letter) != 0 || letter == '?'; });
}

void take_turn(Conversation& conversation, const std::string& message) {
  interrupted = 0;
  std::signal(SIGINT, [](int) { interrupted = 1; });
  try {
    conversation.answer(message);
  } catch (const PromptTooLong& error) {
    print_line(fmt::format(
        "{}{}", error.what(),
        conversation.has_history() ? ". It includes the conversation so far, which /clear forgets" : ""));
  } catch (const Error& error) {
    print_line(error.what());
  }
  std::signal(SIGINT, SIG_DFL);
}

void chat(Conversation& conversation) {
  constexpr const char* kHelp =
      "Type a message. Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves.\n";
  LineEditor editor;
  write_log(fmt::format("{}\n", kHelp));
  while (const std::optional<std::string> message = editor.read()) {
    const std::string_view line = trimmed(*message);
    if (line == "/exit") return;
    if (line == "/clear") {
      conversation.clear();
    } else if (is_command(line)) {
      write_log(kHelp);
    } else if (!line.empty()) {
      take_turn(conversation, *message);
    }
    write_log("\n");
  }
  write_log("\n");
}

}  // namespace

void run_prompt(RunOptions options) {
  check_options(options.engine);
  options.engine.max_batch = 1;
  options.engine.prompt_form = options.raw ? PromptForm::kText : PromptForm::kChat;
  if (Engine::follow(options.engine)) return;
  PipedText piped(options.prompt.has_value());
  const bool is_chat = !options.prompt && isatty(STDIN_FILENO) != 0;
  if (!is_chat && !options.prompt && piped.join("").empty())
    fail("there is no prompt; give one as an argument or on standard input, or use --input FILE.jsonl");
  Conversation conversation(options);
  if (is_chat) return chat(conversation);
  conversation.answer(piped.join(options.prompt.value_or("")));
  piped.check_none_came_late();
}

}  // namespace forerun::cli
