#include <CLI/CLI.hpp>
#include <new>
#include <sstream>

#include "bench/bench.h"
#include "cli/bench_url.h"
#include "cli/command_line.h"
#include "cli/integer_flags.h"
#include "cli/log.h"
#include "cli/run.h"
#include "cli/serve_flags.h"
#include "cli/terminal.h"
#include "cli/train.h"
#include "inspect/inspect.h"
#include "protocol/tree_json.h"
#include "runtime/tokenized_request.h"

namespace forerun::cli {
namespace {

void add_engine_flags(CLI::App& command, EngineOptions& options) {
  options.on_notice = print_notice;
  options.on_download = DownloadBar();
  command
      .add_option("MODEL", options.model,
                  "A model's folder or GGUF file, or its id on the Hugging Face hub: owner/name, or for GGUF "
                  "owner/name:Q4_K_M")
      ->required();
  command
      .add_option("--draft", options.draft,
                  "auto, none, lookup, self, mtp, or a drafter or a smaller model, named like MODEL")
      ->capture_default_str();
  command.add_option(
      "--draft-tokens", options.draft_tokens,
      "A fixed number of drafts for a request in a round, up to 63 (default: sized by measurement)");
  command.add_option_function<std::string>(
      "--tree", [&options](const std::string& json) { options.tree = read_tree_choices(json); },
      "A static tree for a neural drafter, as eagle_choices: [[0],[1],[0,0]]");
  command.add_option("--draft-window", options.draft_window,
                     "The most recent tokens that a neural drafter attends to");
  command.add_flag("--mtp-zero-first", options.mtp_zero_first,
                   "An MTP layer gets zeros for its first embedding, as in vLLM");
  command.add_option("--quant", options.quant, "Round the weights at load: none, int8, int4 or fp8")
      ->capture_default_str();
  command.add_option("--draft-quant", options.draft_quant,
                     "The same for a drafter and its head (default: as the model, or the fastest)");
  command.add_option("--kv-cache-dtype", options.kv_cache_dtype, "auto, which is bf16, or int8")
      ->capture_default_str();
  command.add_option("--lora", options.lora,
                     "The folder or hub id of a PEFT adapter, which runs beside the weights");
  command.add_option("--device", options.device, "auto, cpu or cuda")->capture_default_str();
  command.add_option("--gpu-memory-utilization", options.memory_share,
                     "The share of the device's whole memory that the weights, the KV cache and the "
                     "activations take together");
  command.add_option(
      "--cpu-experts", options.cpu_experts,
      "Keep the experts of this many layers in host memory (default: the fewest that let the model fit)");
  command.add_option("--cpu-layers", options.cpu_layers, "The same for whole layers");
  command.add_option("--expert-cache-gib", options.expert_cache_gib,
                     "GPU memory for the most used of those experts (default: what is spare)");
  command.add_option("--threads", options.threads, "CPU threads (default: one for each core)");
  command.add_option("--max-model-len", options.max_model_len,
                     "The most tokens in a prompt and its answer together");
  command.add_option("--max-batch,--max-num-seqs", options.max_batch, "The most requests that run together");
  command.add_option("--prefill-chunk", options.prefill_chunk,
                     "A fixed limit on the prompt tokens in a round (default: sized by time)");
}

// The flags of every command that generates.
void add_generation_flags(CLI::App& command, EngineOptions& options, SamplingFlags& flags) {
  add_engine_flags(command, options);
  command.add_option("--max-tokens", flags.max_tokens, "The most tokens in an answer");
  command.add_option("--temperature", flags.temperature, "0 is greedy");
  command.add_option("--top-k", flags.top_k, "Sample from so many of the likeliest tokens");
  command.add_option("--top-p", flags.top_p,
                     "Sample from the likeliest tokens that have this much probability");
  command.add_option("--min-p", flags.min_p, "Drop tokens less likely than this times the likeliest");
  command.add_option("--seed", flags.seed, "The same seed gives the same answer, with any drafter");
  command.add_option("--repetition-penalty", flags.repetition_penalty,
                     "Above 1, discourages tokens of the prompt and the answer");
  command.add_option("--presence-penalty", flags.presence_penalty,
                     "Taken from the logit of a token that the answer has");
  command.add_option("--frequency-penalty", flags.frequency_penalty,
                     "The same, for each time that it has it");
  command.add_flag("!--no-lookup", options.with_lookup, "Use a neural drafter alone");
}

void add_cache_flags(CLI::App& command, EngineOptions& options) {
  command.add_option("--task", options.task, "generate, embed or rerank (default: as the model's files say)");
  command.add_flag("--language-model-only,--no-mmproj", options.language_model_only,
                   "Leave the vision tower out");
  command.add_option("--image-max-tokens", options.image_max_tokens,
                     "Scale pictures to about this many tokens at most");
  command
      .add_option("--allowed-media-domains", options.allowed_media_domains,
                  "Hosts that images may be fetched from, as HOST or HOST:PORT (default: none)")
      ->delimiter(',');
  command.add_option("--allowed-local-media-path", options.allowed_local_media_path,
                     "A folder that file:// links to images may name (default: none)");
  command.add_option("--mmproj", options.mmproj, "A GGUF model's vision tower (default: the file beside it)");
  command.add_flag("!--no-prefix-cache", options.prefix_cache, "Compute every prompt from its start");
  command.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching", options.prefix_cache)->group("");
  command.add_option(
      "--kv-host-gib", options.kv_host_gib,
      "Host memory for cached prompts that leave the GPU (default: a quarter of what is free)");
  command.add_option("--kv-dir", options.kv_dir, "Also keep cached prompts in this folder, across restarts");
  command.add_option("--kv-dir-gib", options.kv_dir_gib, "The most that --kv-dir holds (default: 32)");
  command.add_option("--kv-cache-tokens", options.kv_cache_tokens,
                     "The KV cache's size (default: what is needed and fits)");
}

void add_rank_flags(CLI::App& command, ParallelOptions& options) {
  command.add_option("--tp,--tensor-parallel-size", options.tensor,
                     "Under mpirun: ranks that split heads and MLPs");
  command.add_option("--dp,--data-parallel-size", options.data, "Replicas, each with its own requests");
  command.add_option("--cp,--prefill-context-parallel-size", options.context, "Ranks that split prompts");
  command.add_option("--pp,--pipeline-parallel-size", options.pipeline,
                     "Stages, each with a range of the layers");
  command.add_option("--dcp,--decode-context-parallel-size", options.decode_context,
                     "Ranks that shard each request's KV");
  command.add_option("--ep,--expert-parallel-size", options.experts,
                     "Groups that the experts are divided into");
  command.add_flag("--enable-expert-parallel", options.spreads_experts, "One group of experts for each rank");
  command
      .add_option("--expert-exchange", options.exchange, "auto, all-gather, all-to-all, low-latency or fused")
      ->capture_default_str();
}

void add_run(CLI::App& app, RunOptions& options) {
  CLI::App& run = *app.add_subcommand("run", "Answer a prompt, chat, or answer a file of requests");
  add_generation_flags(run, options.engine, options.sampling);
  add_cache_flags(run, options.engine);
  add_rank_flags(run, options.engine.parallel);
  CLI::Option* prompt =
      run.add_option("PROMPT", options.prompt, "Piped text goes before it. With neither: a chat");
  CLI::Option* raw =
      run.add_flag("--raw", options.raw, "Continue the prompt as it is, without the chat template");
  CLI::Option* show = run.add_flag("--show-drafts", options.show_drafts, "Colour the accepted drafts");
  CLI::Option* image =
      run.add_option("--image", options.images, "A picture for the first message; may be repeated")
          ->allow_extra_args(false)
          ->check(CLI::ExistingFile);
  run.add_option("--input", options.input,
                 "A file of OpenAI request bodies, or an OpenAI Batch file; - for standard input")
      ->excludes(prompt, raw, show, image);
  run.callback([&options] {
    check_sampling(options.sampling.over({}));
    options.input ? run_batch(options) : run_prompt(options);
  });
}

void add_serve(CLI::App& app, ServeFlags& flags) {
  CLI::App& serve = *app.add_subcommand("serve", "Serve OpenAI and Anthropic clients");
  EngineOptions& options = flags.options.engine;
  add_generation_flags(serve, options, flags.sampling);
  add_cache_flags(serve, options);
  add_rank_flags(serve, options.parallel);
  add_serve_flags(serve, flags);
}

struct BenchFlags {
  BenchOptions options;
  UrlFlags url;
  SamplingFlags sampling;
  bool json = false;
};

void add_bench(CLI::App& app, BenchFlags& flags) {
  CLI::App& bench = *app.add_subcommand(
      "bench", "Measure plain decoding against each drafter and the hardware, or a server under load");
  BenchOptions& options = flags.options;
  const auto add_list = [&](const char* name, auto& list, const char* help) {
    return bench.add_option(name, list, help)->delimiter(',')->allow_extra_args(false);
  };
  add_generation_flags(bench, options.engine, flags.sampling);
  add_rank_flags(bench, options.engine.parallel);
  add_list("--exchanges", options.exchanges, "Time the rounds with each of these expert exchanges")
      ->excludes("--expert-exchange");
  bench.add_option("--prompts,--input", options.prompt_file,
                   "A file of request bodies, or in Spec-Bench's format");
  bench.add_option("--max-prompts", options.max_prompts, "Use only the first prompts; 0 times rounds alone");
  bench.add_option("--context", options.context,
                   "Tokens of context for timing rounds (default: 256, on a GPU 1024)");
  add_list("--rows", options.rows, "The sizes of the rounds to time, such as 1,8,32");
  bench.add_option("--repeats", options.repeats, "How often to time each")->capture_default_str();
  CLI::Option* random = bench.add_flag("--random-weights", options.random_weights,
                                       "MODEL may then be a config.json or one of " + built_in_shapes());
  const std::map<std::string, Precision> formats{{"bf16", Precision::kBf16},
                                                 {"w8a8", Precision::kW8A8},
                                                 {"fp8", Precision::kFp8},
                                                 {"mxfp4", Precision::kCodes}};
  bench
      .add_option_function<std::string>(
          "--random-format",
          [&options, formats](const std::string& name) { options.random_format = formats.at(name); },
          "Of the random weights' layers, or with mxfp4 of their experts")
      ->check(CLI::IsMember(formats))
      ->needs(random);
  bench.add_option("--simulate-acceptance", options.simulated_acceptance,
                   "Add a drafter that is right with this probability");
  add_list("--fixed", options.fixed_drafts,
           "Add the drafter with these fixed numbers of drafts, such as 1,3,7");
  CLI::Option* batches = add_list("--batches", options.batches,
                                  "Compare the drafters at each of these batch sizes, such as 1,8,64")
                             ->excludes("--max-batch");
  bench.add_flag("--prompts-first", options.prompts_first,
                 "Start a batch's clock when it has read all its prompts");
  bench.add_flag("--profile", options.profile, "Split a GPU's time for a round into its parts");
  bench.add_flag("--skip-loops", options.skip_loops, "Leave out prompts whose answers end in a loop")
      ->excludes("--max-batch")
      ->excludes(batches);
  bench.add_flag("--brief", options.brief, "Leave out lookup and the neural drafter on their own");
  CLI::Option* workloads = bench.add_flag("--workloads", options.workloads,
                                          "Time long prompts, batches and a mixed load, without drafts");
  for (const char* other :
       {"--prompts", "--max-prompts", "--rows", "--repeats", "--simulate-acceptance", "--fixed", "--batches",
        "--prompts-first", "--profile", "--skip-loops", "--brief", "--draft", "--draft-tokens"})
    workloads->excludes(other);
  bench.add_flag("--json", flags.json, "Print JSON in place of a table");
  add_url_flags(bench, flags.url);
  bench.callback([&flags, &bench] {
    flags.options.sampling = flags.sampling.over(flags.options.sampling);
    if (!flags.url.load.urls.empty()) return bench_url(flags.url, flags.options, flags.sampling, flags.json);
    if (bench.count("MODEL") == 0) throw CLI::RequiredError("MODEL");
    if (follow_bench(flags.options)) return;
    const BenchReport report = run_bench(flags.options);
    emit(flags.json ? format_json(report) : format_table(report));
  });
}

void add_inspect(CLI::App& app, EngineOptions& options) {
  CLI::App& command =
      *app.add_subcommand("inspect", "Describe a model and its drafter, and check that the drafter works");
  add_engine_flags(command, options);
  command.callback([&options] { emit(inspect(options)); });
}

int run_command(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "train") exec_trainer({argv + 2, argv + argc});
  CLI::App app("Forerun runs language models with exact speculative decoding.", "forerun");
  app.set_version_flag("--version", "forerun " FORERUN_VERSION);
  app.require_subcommand(1);
  RunOptions run;
  ServeFlags serve;
  BenchFlags bench;
  EngineOptions inspected;
  add_run(app, run);
  add_serve(app, serve);
  add_bench(app, bench);
  add_inspect(app, inspected);
  app.add_subcommand("train", "Train a drafter for a model");
  make_integer_flags_decimal(app);
  try {
    parse_command_line(app, {argv + 1, argv + argc});
  } catch (const CLI::Success& request) {  // for the help or the version
    std::ostringstream text;
    app.exit(request, text);
    emit(text.str());
  } catch (const CLI::ParseError& error) {
    print_line(error.what());
    write_log("Run with --help for more information.\n");
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace forerun::cli

int main(int argc, char** argv) {
  forerun::cli::guard_standard_streams();
  try {
    return forerun::cli::run_command(argc, argv);
  } catch (const std::bad_alloc&) {
    forerun::cli::write_log(
        "forerun: out of memory; free some, or use a smaller model, --max-model-len or --max-batch\n");
  } catch (const std::exception& error) {
    forerun::cli::print_line(error.what());
  }
  return 1;
}
