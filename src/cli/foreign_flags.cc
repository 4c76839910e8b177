// The flags of `vllm serve` and `llama-server` that Forerun lacks or reads differently.
// docs/switching.md describes this table.
#include "cli/foreign_flags.h"

#include <fmt/core.h>

#include <string>

#include "load/options.h"
#include "state/draft_tree.h"

namespace forerun::cli {
namespace {

using enum ForeignFlag::ValueKind;
using enum ForeignFlag::Action;

// clang-format off
constexpr ForeignFlag kForeignFlags[] = {
    // The model and its files.
    {"-m --model", kValue, "", kRename, "MODEL"},
    {"-hf -hfr --hf-repo", kValue, "", kGguf, "MODEL"},
    {"--revision", kValue, "", kRename, "REVISION"},
    {"-hff --hf-file", kValue, "", kRefuse, "name the file by its quantisation, as in -hf owner/name:Q4_K_M"},
    {"-mu --model-url -dr --docker-repo", kValue, "", kRefuse, "give a hub id, or download the file and give its path"},
    {"-hft --hf-token", kValue, "", kSetEnv, "HF_TOKEN"},
    {"--download-dir", kValue, "", kSetEnv, "HF_HUB_CACHE"},
    {"--offline", kNothing, "", kSetEnv, "HF_HUB_OFFLINE=1"},
    {"--trust-remote-code --no-trust-remote-code", kNothing, "", kAccept},
    {"--code-revision --safetensors-load-strategy --model-impl --max-parallel-loading-workers", kValue, "", kAccept},
    {"--model-loader-extra-config", kJson, "", kAccept},
    {"--load-format", kValue, "auto safetensors fastsafetensors runai_streamer gguf pt hf", kAccept},
    {"--tokenizer-mode --config-format", kValue, "auto hf slow", kAccept},
    {"--load-format", kValue, "dummy", kRefuse, "use forerun bench --random-weights"},
    {"--load-format --tokenizer-mode --config-format", kValue, "", kRefuse,
     "leave it out, and give a model in the Hugging Face or GGUF format"},
    {"--tokenizer --tokenizer-revision --hf-config-path", kValue, "", kRefuse,
     "leave it out: the tokenizer and the config come from the model's folder or GGUF file"},
    {"--hf-overrides --rope-scaling --rope-theta --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx "
     "--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast --override-kv", kValue, "", kRefuse,
     "set it in config.json, in a copy of the model's folder"},
    {"--config --models-preset", kValue, "", kRefuse, "give the file's settings as flags"},
    {"--models-dir --models-max", kValue, "", kRefuse, "start a server for each model"},

    // Precision.
    {"--dtype", kValue, "auto bfloat16 bf16", kAccept},
    {"--dtype", kValue, "half float16 fp16", kNote, "16-bit weights run in bf16"},
    {"--dtype", kValue, "", kRefuse, "use --dtype auto, which is bf16 with sums in fp32, or --quant for less"},
    {"-q --quantization", kValue,
     "awq awq_marlin gptq gptq_marlin marlin moe_wna16 compressed-tensors mxfp4 gguf ascend", kNote,
     "the checkpoint tells its own format; --quant int4 rounds one that is not quantised"},
    {"-q --quantization", kValue, "None", kAccept},
    {"-q --quantization", kValue, "none int8 int4 fp8", kRename, "--quant"},
    {"-q --quantization", kValue, "", kRefuse, "use --quant int4, int8 or fp8 on weights that are not quantised"},
    {"--kv-cache-dtype", kValue, "float16 half fp16 f16", kRename, "--kv-cache-dtype=auto"},
    {"--kv-cache-dtype", kValue, "fp8 fp8_e4m3 fp8_e5m2", kRefuse, "use --kv-cache-dtype int8, which is as small"},
    {"-ctk --cache-type-k -ctv --cache-type-v", kValue, "f16 bf16", kRename, "--kv-cache-dtype=auto"},
    {"-ctk --cache-type-k -ctv --cache-type-v", kValue, "q8_0", kRename, "--kv-cache-dtype=int8"},
    {"-ctk --cache-type-k -ctv --cache-type-v", kValue, "", kRefuse, "use f16 or q8_0, which is --kv-cache-dtype int8"},

    // Context, batches and memory.
    {"--max-model-len", kValue, "auto -1", kAccept},
    {"-c --ctx-size", kValue, "0", kAccept},
    {"-c --ctx-size", kValue, "", kRename, "--max-model-len"},
    {"-np --parallel", kValue, "-1", kAccept},
    {"-np --parallel", kValue, "", kRename, "--max-batch"},
    {"-nocb --no-cont-batching", kNothing, "", kRefuse, "use --max-batch 1 to run one request at a time"},
    {"-ub --ubatch-size --max-num-batched-tokens", kValue, "", kRename, "--prefill-chunk", kMaxPrefillChunk},
    {"--no-cache-prompt", kNothing, "", kRename, "--no-prefix-cache"},
    {"--kv-cache-memory-bytes --num-gpu-blocks-override", kValue, "", kRefuse, "use --kv-cache-tokens"},
    {"--context-shift", kNothing, "", kRefuse, "leave it out and raise --max-model-len: an answer ends with the context"},
    {"--kv-offloading-size", kValue, "", kRename, "--kv-host-gib"},
    {"-cram --cache-ram", kValue, "0", kRename, "--kv-host-gib=0"},
    {"-cram --cache-ram", kValue, "", kNote, "--kv-host-gib sizes the prefix cache in host memory"},
    {"-b --batch-size --keep --cache-reuse -dt --defrag-thold -ctxcp --ctx-checkpoints "
     "--swa-checkpoints -sps --slot-prompt-similarity -fitt --fit-target -fitc --fit-ctx --block-size --swap-space "
     "--prefix-caching-hash-algo --mamba-cache-mode", kValue, "", kAccept},
    {"-cb --cont-batching --cache-prompt --no-context-shift -kvu --kv-unified -no-kvu --no-kv-unified --swa-full "
     "--use-v2-block-manager --no-enable-chunked-prefill --async-scheduling --no-async-scheduling "
     "--disable-hybrid-kv-cache-manager", kNothing, "", kAccept},
    {"-fit --fit --enable-chunked-prefill", kSwitch, "", kAccept},
    {"--disable-sliding-window", kNothing, "", kRefuse, "set --max-model-len to the window's size, which has the same effect"},
    {"--kv-transfer-config --slot-save-path", kValue, "", kRefuse,
     "leave it out: the prefix cache reuses KV unasked, and --kv-dir keeps it on disk"},
    {"--sleep-idle-seconds", kValue, "-1", kAccept},
    {"--sleep-idle-seconds", kValue, "", kRefuse, "leave it out, and stop the server to free its memory"},
    {"--enable-sleep-mode", kNothing, "", kRefuse, "leave it out, and stop the server to free its memory"},
    {"--scheduling-policy", kValue, "fcfs", kAccept},
    {"--scheduling-policy", kValue, "", kRefuse, "leave it out: requests run in the order of their arrival"},

    // Devices, threads and kernels.
    {"-t --threads", kValue, "-1", kAccept},
    {"-t", kValue, "", kRename, "--threads"},
    {"-ngl --gpu-layers --n-gpu-layers", kValue, "0", kRename, "--device=cpu"},
    {"-ngl --gpu-layers --n-gpu-layers", kValue, "-1 auto all 99 100 999 1000 9999", kAccept},
    {"-ngl --gpu-layers --n-gpu-layers", kValue, "", kNote, "as many layers as fit run on the GPU; --cpu-layers fixes the others"},
    {"-dev --device", kValue, "none", kRename, "--device=cpu"},
    {"-dev --device", kValue, "CUDA0", kRename, "--device=cuda"},
    {"-mg --main-gpu --cpu-offload-gb", kValue, "0", kAccept},
    {"-dev -mg --main-gpu", kValue, "", kRefuse, "choose a GPU with CUDA_VISIBLE_DEVICES"},
    {"-ncmoe --n-cpu-moe", kValue, "", kRename, "--cpu-experts"},
    {"-cmoe --cpu-moe", kNothing, "", kRename, "--cpu-experts=1000000"},
    {"--cpu-offload-gb", kValue, "", kNote, "weights that do not fit stay in host memory; --cpu-experts and --cpu-layers fix them"},
    {"-ot --override-tensor", kValue, "", kRefuse, "use --cpu-moe, --cpu-experts N or --cpu-layers N"},
    {"-nkvo --no-kv-offload", kNothing, "", kRefuse, "leave it out: the KV cache stays on the GPU, and spills to the host when full"},
    {"-C --cpu-mask -Cr --cpu-range --numa", kValue, "", kRefuse, "start Forerun under taskset or numactl"},
    {"--mlock", kNothing, "", kNote, "the weights are read into memory, but not locked there"},
    {"-fa --flash-attn", kSwitch, "", kAccept},
    {"-O -cc --compilation-config", kJson, "", kAccept},
    {"--cudagraph-capture-sizes --cuda-graph-sizes", kNumbers, "", kAccept},
    {"--disable-frontend-multiprocessing -dio --direct-io --no-direct-io --no-host --no-op-offload", kNothing, "", kAccept},
    {"-tb --threads-batch --threads-http --poll --prio --cpu-strict -lm --load-mode "
     "--optimization-level --max-seq-len-to-capture --max-cudagraph-capture-size --attention-backend --moe-backend "
     "--num-scheduler-steps --api-server-count", kValue, "", kAccept},
    {"--mmap --no-mmap --warmup --no-warmup -kvo --kv-offload -nr --no-repack --check-tensors --enforce-eager "
     "--no-enforce-eager -O0 -O1 -O2 -O3 --disable-cascade-attn --disable-custom-all-reduce", kNothing, "", kAccept},

    // Several GPUs.
    {"-tp", kValue, "", kRename, "--tp"},
    {"-dp", kValue, "", kRename, "--dp"},
    {"-pp", kValue, "", kRename, "--pp"},
    {"-dcp", kValue, "", kRename, "--dcp"},
    {"-pcp", kValue, "", kRename, "--cp"},
    {"-ep", kNothing, "", kRename, "--enable-expert-parallel"},
    {"--nnodes -ts --tensor-split", kValue, "1", kAccept},
    {"-sm --split-mode", kValue, "none layer", kAccept},
    {"--nnodes -sm --split-mode -ts --tensor-split "
     "--rpc", kValue, "", kRefuse, "split the model with --tp N or --pp N, under mpirun -n N"},
    {"--distributed-executor-backend", kValue, "", kAccept},

    // Sampling. The samplers that Forerun lacks are accepted with the values that turn them off.
    {"--temp", kValue, "", kRename, "--temperature"},
    {"-s --seed -n --predict --n-predict", kValue, "-1", kAccept},
    {"-s", kValue, "", kRename, "--seed"},
    {"-n --predict --n-predict", kValue, "-2", kAccept},
    {"-n --predict --n-predict", kValue, "", kRename, "--max-tokens"},
    {"--repeat-penalty", kValue, "", kRename, "--repetition-penalty"},
    {"--repeat-last-n", kValue, "", kRename, "PENALTY_WINDOW"},
    {"--samplers --sampler-seq --sampling-seq", kValue, "", kRefuse,
     "leave it out: the order of penalties, --temperature, --top-k, --top-p and --min-p is fixed"},
    {"--mirostat --dry-multiplier --xtc-probability --dynatemp-range", kValue, "0 0.0", kAccept},
    {"--typical --typical-p", kValue, "1 1.0", kAccept},
    {"--top-nsigma --top-n-sigma", kValue, "-1 -1.0 0 0.0", kAccept},
    {"--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --xtc-threshold --mirostat-lr "
     "--mirostat-ent --dynatemp-exp", kValue, "", kAccept},
    {"--mirostat --dry-multiplier --xtc-probability --dynatemp-range --typical --typical-p --top-nsigma --top-n-sigma",
     kValue, "", kRefuse, "use --top-k, --top-p, --min-p or --repetition-penalty"},
    {"--ignore-eos", kNothing, "", kRefuse, "send ignore_eos in the request"},
    {"-l --logit-bias", kValue, "", kRefuse, "send logit_bias in the request"},
    {"-r --reverse-prompt", kValue, "", kRefuse, "send stop in the request"},
    {"--grammar --grammar-file -j --json-schema -jf --json-schema-file", kValue, "", kRefuse,
     "send grammar or response_format in the request"},
    {"--guided-decoding-backend --max-logprobs", kValue, "", kAccept},
    {"--structured-outputs-config", kJson, "", kAccept},

    // Drafters and adapters.
    {"-md --model-draft --spec-draft-model --speculative-model", kValue, "[ngram]", kRename, "--draft=lookup"},
    {"-md --model-draft --spec-draft-model --speculative-model", kValue, "", kRename, "--draft"},
    {"-hfd -hfrd --hf-repo-draft --spec-draft-hf", kValue, "", kGguf, "--draft"},
    {"--draft-max --draft-n --spec-draft-n-max --num-speculative-tokens", kValue, "", kRename, "--draft-tokens",
     kMaxNodes - 1},
    {"-sc", kValue, "", kRename, "--speculative-config"},
    {"--spec-type", kValue, "none", kRename, "--draft=none"},
    {"--spec-type", kValue, "draft-mtp", kRename, "--draft=mtp"},
    {"--spec-type", kValue, "", kNote, "a drafter's files tell its method, and lookup is always on"},
    {"--draft-min --draft-n-min --spec-draft-n-min --draft-p-min --spec-draft-p-min -ngld --gpu-layers-draft "
     "--n-gpu-layers-draft --spec-draft-ngl -cd --ctx-size-draft -td --threads-draft -ctkd --cache-type-k-draft "
     "-ctvd --cache-type-v-draft --ngram-prompt-lookup-max --spec-ngram-size-n --spec-ngram-size-m "
     "--spec-ngram-min-hits --max-lora-rank --max-loras", kValue, "", kAccept},
    {"--spec-default --enable-lora", kNothing, "", kAccept},
    {"--lora-modules --lora-scaled", kValue, "", kRefuse, "give one PEFT adapter with --lora, for all requests"},

    // Chat templates, tool calls and reasoning.
    {"--chat-template-file", kValue, "", kRename, "--chat-template"},
    {"--jinja --enable-auto-tool-choice --enable-reasoning", kNothing, "", kAccept},
    {"--no-jinja", kNothing, "", kRefuse, "leave it out, or give a Jinja template with --chat-template"},
    {"--tool-call-parser --reasoning-parser --tool-parser-plugin --reasoning-parser-plugin", kValue, "", kNote,
     "the chat template tells the form of tool calls and reasoning"},
    {"--chat-template-content-format", kValue, "", kAccept},
    {"--response-role", kValue, "assistant", kAccept},
    {"--response-role", kValue, "", kRefuse, "leave it out, and name the role in a --chat-template"},
    {"--no-prefill-assistant", kNothing, "", kNote,
     "a last assistant message is continued only with continue_final_message, or on /v1/messages"},
    {"-sp --special", kNothing, "", kRefuse, "send skip_special_tokens: false in the request"},
    {"--reasoning-format", kValue, "auto deepseek", kAccept},
    {"--reasoning-format", kValue, "", kRefuse, "leave it out, and read the reasoning from reasoning_content"},
    {"-rea --reasoning", kValue, "auto", kAccept},
    {"--reasoning-budget", kValue, "-1", kAccept},
    {"-rea --reasoning --reasoning-budget --reasoning-effort", kValue, "", kRefuse,
     "send reasoning_effort in the request, where \"none\" turns reasoning off"},
    {"--chat-template-kwargs --default-chat-template-kwargs", kValue, "", kRefuse,
     "send chat_template_kwargs in the request"},

    // Models of other kinds.
    {"--runner", kValue, "auto generate pooling", kAccept},
    {"--runner --convert", kValue, "", kRefuse, "use --task embed or --task rerank"},
    {"--pooling", kValue, "", kRefuse, "leave it out: the model's own files say how it pools"},
    {"--embedding --embeddings --rerank --reranking", kNothing, "", kNote, "the model's files or --task choose the task"},
    {"-mm", kValue, "", kRename, "--mmproj"},
    {"-mmu --mmproj-url", kValue, "", kRefuse, "download the file, and give its path to --mmproj"},
    {"--no-mmproj-auto", kNothing, "", kRename, "--no-mmproj"},
    {"--mm-processor-kwargs", kJson, "{}", kAccept},
    {"--mm-processor-kwargs", kJson, "", kNote, "the model's files and --image-max-tokens say how images are resized"},
    {"--image-max-tokens", kValue, "-1", kAccept},
    {"--image-min-tokens", kValue, "", kNote, "the model's own files say how images are resized"},
    {"--limit-mm-per-prompt", kJson, "", kNote, "only the context limits images; --language-model-only turns them off"},
    {"--mm-encoder-tp-mode --mm-processor-cache-type --mm-processor-cache-gb", kValue, "", kAccept},
    {"--mmproj-auto --mmproj-offload --no-mmproj-offload --disable-mm-preprocessor-cache", kNothing, "", kAccept},

    // HTTP and logs.
    {"-a --alias", kValue, "", kRenameEach, "--served-model-name"},
    {"--cors-origins", kValue, "", kRename, "--allowed-origins"},
    {"--allowed-methods --allowed-headers", kValue, R"(["*"])", kAccept},
    {"--allowed-methods --allowed-headers", kValue, "", kRefuse, "leave it out, and limit the pages with --allowed-origins"},
    {"--allow-credentials", kNothing, "", kRefuse, "leave it out, and let pages send an --api-key in place of cookies"},
    {"--enable-force-include-usage", kNothing, "", kRefuse, "send stream_options.include_usage in the request"},
    {"--enable-request-id-headers", kNothing, "", kRefuse, "leave it out, and read the id in the response's body"},
    {"--props", kNothing, "", kRefuse, "leave it out: settings change only with a restart"},
    {"--stream-interval", kValue, "", kAccept},
    {"--enable-log-outputs", kNothing, "", kNote, "answers are not logged"},
    {"-to --timeout", kValue, "", kRename, "--idle-timeout"},
    {"--ssl-key-file --ssl-cert-file --ssl-keyfile --ssl-certfile --ssl-ca-certs --api-prefix --root-path --uds --path",
     kValue, "", kRefuse, "put a reverse proxy in front of the server"},
    {"--log-file", kValue, "", kRefuse, "redirect standard error, with 2> FILE"},
    {"--no-webui --no-ui", kNothing, "", kNote, "the page at / stays, and needs the API key like any client"},
    {"--log-colors", kSwitch, "", kAccept},
    {"-lv --verbosity --log-verbosity --uvicorn-log-level --max-log-len", kValue, "", kAccept},
    {"--metrics --slots --no-slots --webui --ui --perf --no-perf -v --verbose --log-verbose --log-disable --log-prefix "
     "--log-timestamps --disable-log-requests --enable-log-requests --no-enable-log-requests --disable-log-stats "
     "--disable-uvicorn-access-log --disable-fastapi-docs --enable-prompt-tokens-details", kNothing, "", kAccept},
};
// clang-format on

bool has_word(std::string_view words, std::string_view word) {
  return word.find(' ') == std::string_view::npos &&
         fmt::format(" {} ", words).find(fmt::format(" {} ", word)) != std::string::npos;
}

}  // namespace

const ForeignFlag* find_foreign_flag(std::string_view name, std::optional<std::string_view> value) {
  for (const ForeignFlag& row : kForeignFlags) {
    if (has_word(row.names, name) && (!value || row.values.empty() || has_word(row.values, *value)))
      return &row;
  }
  return nullptr;
}

}  // namespace forerun::cli
