#include "cli/serve_flags.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "cli/terminal.h"
#include "engine/jobs.h"
#include "engine/vllm_options.h"

namespace forerun::cli {
namespace {

void start_server(const ServeFlags& flags) {
  check_sampling(flags.sampling.over({}));
  server::ServeOptions options = flags.options;
  if (flags.speculative_config) {
    const std::string name = "--speculative-config";
    read_speculative_config(parse_json(*flags.speculative_config, name), name, options.engine);
  }
  if (flags.chat_template) options.engine.chat_template = read_chat_template(*flags.chat_template);
  for (const char* variable : {"FORERUN_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"}) {
    const char* key = std::getenv(variable);
    if (options.api_keys.empty() && key != nullptr && *key != 0) options.api_keys = {key};
  }
  // vLLM takes a JSON list here, of which CLI11 leaves the quotes.
  for (std::string& origin : options.allowed_origins)
    std::erase_if(origin, [](char letter) { return letter == '"' || letter == ' '; });
  options.choose_defaults = [&](const SamplingParams& recommended) {
    return flags.sampling.over(recommended);
  };
  options.on_ready = [&](const std::string& url, const EngineInfo& info) {
    fmt::print(stderr, "forerun: {}", info.memory);
    fmt::print(stderr, "forerun: serving {} at {} ({}, drafter: {}, context: {} tokens, batch: {})\n",
               options.engine.model, url, info.device, info.drafter, info.max_model_len, info.max_batch);
  };
  server::serve(options);
}

}  // namespace

void add_serve_flags(CLI::App& serve, ServeFlags& flags) {
  server::ServeOptions& options = flags.options;
  serve.add_option("--host", options.host, "The address to listen on; 0.0.0.0 for all")
      ->capture_default_str();
  serve.add_option("--port", options.port, "0 takes a free one")->capture_default_str();
  serve.add_option("--served-model-name,--alias", options.model_names,
                   "The model's names; requests for others are refused");
  serve.add_option("--api-key", options.api_keys,
                   "Keys, of which a request needs one (default: FORERUN_API_KEY)");
  serve.add_option("--allowed-origins", options.allowed_origins,
                   "Origins of web pages that may call the server; * for all");
  serve.add_option("--chat-template,--chat-template-file", flags.chat_template,
                   "A Jinja file or its text, in place of the model's");
  serve
      .add_option("--speculative-config", flags.speculative_config,
                  "As vLLM's: JSON with method, model and num_speculative_tokens")
      ->excludes("--draft", "--draft-tokens");
  serve.add_option("--gpu-memory-utilization", options.engine.memory_share,
                   "The share of the memory beside the weights that the KV cache and the rounds may take");
  serve.add_option("--max-queue", options.max_queue, "The most sequences that wait beside a full batch")
      ->capture_default_str();
  serve.add_option("--max-body-bytes", options.max_body_bytes, "The largest request body")
      ->capture_default_str();
  serve.add_option("--idle-timeout", options.idle_seconds, "Seconds until a silent client is dropped")
      ->capture_default_str();
  const auto needless = [] {
    print_notice(
        "vLLM's flags for tool calls and reasoning are ignored, since the chat template tells their form");
  };
  serve.add_flag_callback("--enable-auto-tool-choice", needless)->group("");
  for (const char* name : {"--tool-call-parser", "--reasoning-parser"})
    serve.add_option_function<std::string>(name, [=](const std::string&) { needless(); })->group("");
  serve.callback([&flags] { start_server(flags); });
}

void rename_md(int argc, char** argv) {
  static char long_name[] = "--draft";
  for (char*& argument : std::span(argv, argc)) {
    if (std::string_view(argument) == "--") return;
    if (std::string_view(argument) == "-md") argument = long_name;
  }
}

}  // namespace forerun::cli
