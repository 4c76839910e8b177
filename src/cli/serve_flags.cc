#include "cli/serve_flags.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/fail.h"
#include "cli/log.h"
#include "protocol/vllm_options.h"
#include "runtime/tokenized_request.h"

namespace forerun::cli {
namespace {

// A hub id unchanged, or the last component of a path.
std::string short_name(const std::string& model) {
  std::error_code is_no_path;
  const std::filesystem::path path = std::filesystem::absolute(model, is_no_path).lexically_normal();
  if (!std::filesystem::exists(path, is_no_path)) return model;
  return (path.has_filename() ? path : path.parent_path()).filename().string();
}

// Reads llama.cpp's format: one key on each line, with comments.
void read_api_keys(const std::string& path, std::vector<std::string>& keys) {
  std::string text = read_text(path);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  const std::size_t before = keys.size();
  std::istringstream lines(text);
  for (std::string key; std::getline(lines >> std::ws, key);) {
    if (!key.starts_with('#')) keys.push_back(key.substr(0, key.find_last_not_of(" \t\r") + 1));
  }
  if (keys.size() == before) fail("{} has no API key; put one on each line", path);
}

// vLLM takes a JSON list of origins, which arrives here split at its commas.
void strip_list_syntax(std::string& origin) {
  if (origin.ends_with(']') &&
      (origin.find("://[") == std::string::npos || origin.find(']') + 1 < origin.size()))
    origin.pop_back();  // unless it closes an IPv6 address
  if (origin.starts_with('[')) origin.erase(0, 1);
  std::erase_if(origin, [](char letter) { return letter == '"' || letter == '\'' || letter == ' '; });
}

SamplingFlags read_generation_overrides(const std::string& text) {
  const std::string name = "--override-generation-config";
  Json config = parse_json(text, name);
  if (!config.is_object()) fail("{} is {}, but must be a JSON object", name, quote(config));
  const Fields fields(config, name + ": ");
  SamplingFlags overrides{.max_tokens = fields.integer("max_new_tokens"), .top_k = fields.integer("top_k")};
  config.erase("max_new_tokens");
  config.erase("top_k");
  for (const auto& [key, target] : {std::pair{"temperature", &overrides.temperature},
                                    {"top_p", &overrides.top_p},
                                    {"min_p", &overrides.min_p},
                                    {"repetition_penalty", &overrides.repetition_penalty},
                                    {"presence_penalty", &overrides.presence_penalty},
                                    {"frequency_penalty", &overrides.frequency_penalty}}) {
    *target = fields.number(key);
    config.erase(key);
  }
  if (!config.empty())
    fail("{}: {} is not a sampling default here; leave it out", name, config.begin().key());
  check_sampling(overrides.over({}));
  return overrides;
}

void start_server(const ServeFlags& flags) {
  check_sampling(flags.sampling.over({}));
  server::ServeOptions options = flags.options;
  options.engine.on_notice = print_notice_without_waiting;
  if (flags.speculative_config) {
    const std::string name = "--speculative-config";
    read_speculative_config(parse_json(*flags.speculative_config, name), name, options.engine);
  }
  if (flags.chat_template) options.engine.chat_template = read_chat_template(*flags.chat_template);
  if (flags.api_key_file) read_api_keys(*flags.api_key_file, options.api_keys);
  for (const char* variable : {"FORERUN_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"}) {
    const char* key = std::getenv(variable);
    if (options.api_keys.empty() && key != nullptr && *key != 0) options.api_keys = {key};
  }
  std::ranges::for_each(options.allowed_origins, strip_list_syntax);
  const SamplingFlags overrides = read_generation_overrides(flags.generation_overrides);
  options.choose_defaults = [&](const SamplingParams& recommended) {
    return flags.sampling.over(
        overrides.over(flags.generation_config == "auto" ? recommended : SamplingParams{}));
  };
  options.on_ready = [&](const std::string& url, const EngineInfo& info) {
    write_log("forerun: " + info.memory);
    print_line(fmt::format("serving {} at {} ({}, drafter: {}, context: {} tokens, batch: {})",
                           short_name(options.engine.model), url, info.device, info.drafter,
                           info.max_model_len, info.max_batch));
  };
  server::serve(options);
}

}  // namespace

void add_serve_flags(CLI::App& serve, ServeFlags& flags) {
  server::ServeOptions& options = flags.options;
  serve.add_option("--host", options.host, "The address to listen on; 0.0.0.0 for all")
      ->capture_default_str();
  serve.add_option("--port", options.port, "0 takes a free one")->capture_default_str();
  serve.add_option("--served-model-name", options.model_names,
                   "The model's names; requests for others are refused");
  serve.add_option("--api-key", options.api_keys,
                   "Keys, of which a request needs one (default: FORERUN_API_KEY)");
  serve.add_option("--api-key-file", flags.api_key_file, "A file with more keys, one on each line");
  serve
      .add_option("--allowed-hosts", options.allowed_hosts,
                  "More host names that a loopback server without a key answers to")
      ->delimiter(',');
  serve
      .add_option("--allowed-origins", options.allowed_origins,
                  "Origins of web pages that may call the server; * for all")
      ->delimiter(',');
  serve.add_option("--chat-template", flags.chat_template,
                   "A Jinja or JSON file, or the template's text, in place of the model's");
  serve
      .add_option("--generation-config", flags.generation_config,
                  "auto takes the sampling defaults from the model, and vllm does not")
      ->check(CLI::IsMember({"auto", "vllm"}));
  serve.add_option("--override-generation-config", flags.generation_overrides,
                   "As vLLM's: JSON with sampling defaults");
  serve
      .add_option("--speculative-config", flags.speculative_config,
                  "As vLLM's: JSON with method, model and num_speculative_tokens")
      ->excludes("--draft", "--draft-tokens");
  serve.add_option("--max-queue", options.max_queue, "The most sequences that wait beside a full batch")
      ->capture_default_str();
  serve.add_option("--max-body-bytes", options.max_body_bytes, "The largest request body")
      ->capture_default_str();
  serve.add_option("--max-queue-mib", options.max_queue_mib,
                   "The most MiB in the bodies of all open requests (default: an eighth of the memory)");
  serve.add_option("--idle-timeout", options.idle_seconds, "Seconds until a silent client is dropped")
      ->capture_default_str();
  serve.callback([&flags] { start_server(flags); });
}

}  // namespace forerun::cli
