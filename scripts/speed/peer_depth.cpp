// Times llama.cpp, or with -DIK ik_llama.cpp, after a context that it has not had to compute.
//
// It takes the peer's own flags. For each line "DEPTH TOKENS STEPS" of its input, it runs that many
// steps of that many tokens after DEPTH others, and prints "rate TOKENS_A_SECOND".
// If WINDOWS names a file of token ids, it writes their logits beside that file instead.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>
#include <set>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "common.h"
#include "ggml-backend.h"
#include "llama.h"
#ifndef IK
#include "arg.h"
#endif

constexpr double MOST_SECONDS = 5;  // after which no further step begins
constexpr int VOCAB = 1024;

enum class Stop { AT_ONCE, BEFORE_HEAD, NEVER };
Stop stop = Stop::NEVER;
bool first_step = true;
std::set<ggml_tensor *> caches;
std::mt19937 draw;

// A cache is reached through views, and lies neither with the weights nor with the activations.
// ik_llama.cpp marks its compressed caches as activations, but gives each a buffer of its own.
void note_cache(ggml_tensor *tensor) {
    if (!tensor || tensor->type != GGML_TYPE_F16 || !tensor->buffer) return;
    const auto usage = ggml_backend_buffer_get_usage(tensor->buffer);
    const bool alone = ggml_backend_buffer_get_size(tensor->buffer) < ggml_nbytes(tensor) + 256;
    if (usage == GGML_BACKEND_BUFFER_USAGE_ANY ||
        (usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE && alone))
        caches.insert(tensor);
}

// The scheduler computes, as one graph, all nodes up to the first that this asks to see. So fusion
// is as without a callback. Refusing that node then ends the step, whose cells still count as used.
using Answer = std::invoke_result_t<ggml_backend_sched_eval_callback, ggml_tensor *, bool, void *>;
Answer on_node(ggml_tensor *node, bool asking, void *) {
    if (!asking) return false;
    if (first_step) note_cache(node->view_src);
    return stop == Stop::AT_ONCE ||
           (stop == Stop::BEFORE_HEAD && !std::strcmp(node->name, "result_norm"));
}

// With zeros, an indexer would choose neighbours, and a softmax would never rescale.
void fill_caches() {
    static const std::vector<ggml_fp16_t> noise = [] {
        std::vector<ggml_fp16_t> values(100003);  // a prime, so that no two rows are alike
        std::normal_distribution<float> normal;
        for (auto &value : values) value = ggml_fp32_to_fp16(normal(draw));
        return values;
    }();
    const size_t piece = noise.size() * sizeof noise[0];
    for (ggml_tensor *cache : caches)
        for (size_t at = 0, end = ggml_nbytes(cache); at < end; at += piece)
            ggml_backend_tensor_set(cache, noise.data(), at, std::min(piece, end - at));
}

// A last layer leaves out its experts for tokens that need no logits, so all tokens ask for them.
void step(llama_context *context, int start, int tokens) {
    llama_batch batch = llama_batch_init(tokens, 0, 1);
    batch.n_tokens = tokens;
    for (int i = 0; i < tokens; i++) {
        batch.token[i] = draw() % VOCAB;
        batch.pos[i] = start + i;
        batch.n_seq_id[i] = batch.logits[i] = 1;
        batch.seq_id[i][0] = 0;
    }
    if (llama_decode(context, batch)) throw std::runtime_error("llama_decode failed");
    llama_synchronize(context);
    llama_batch_free(batch);
    first_step = false;
}

// Recurrent and compressed state cannot be cut back, so every measurement begins anew.
void start_at(llama_context *context, int depth) {
#ifdef IK
    llama_kv_cache_clear(context);
#else
    llama_memory_clear(llama_get_memory(context), true);
#endif
    stop = Stop::AT_ONCE;
    for (int at = 0, most = llama_n_ubatch(context); at < depth; at += most)
        step(context, at, std::min(most, depth - at));
    if (depth) fill_caches();
}

double rate(llama_context *context, int depth, int tokens, int steps) {
    using Clock = std::chrono::steady_clock;
    start_at(context, depth);
    stop = tokens > 1 ? Stop::BEFORE_HEAD : Stop::NEVER;
    const auto began = Clock::now();
    double seconds = 0;
    int done = 0;
    while (done < steps && seconds < MOST_SECONDS) {
        step(context, depth + tokens * done++, tokens);
        seconds = std::chrono::duration<double>(Clock::now() - began).count();
    }
    if (stop == Stop::NEVER && !std::isnormal(*llama_get_logits_ith(context, 0)))
        throw std::runtime_error("the logits are zero or not finite");
    return tokens * done / seconds;
}

// Those of the second half of each window.
void write_logits(llama_context *context, const std::string &path) {
    constexpr int WINDOW = 512;
    const llama_model *model = llama_get_model(context);
    const int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::ifstream ids(path, std::ios::binary);
    std::ofstream out(path + ".logits", std::ios::binary);
    llama_batch batch = llama_batch_init(WINDOW, 0, 1);
    batch.n_tokens = WINDOW;
    while (ids.read(reinterpret_cast<char *>(batch.token), WINDOW * sizeof *batch.token)) {
        start_at(context, 0);
        stop = Stop::NEVER;
        for (int i = 0; i < WINDOW; i++) {
            batch.pos[i] = i;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i] = i >= WINDOW / 2;
        }
        if (llama_decode(context, batch)) throw std::runtime_error("llama_decode failed");
        for (int i = WINDOW / 2; i < WINDOW; i++)
            out.write(reinterpret_cast<char *>(llama_get_logits_ith(context, i)), 4 * vocab);
    }
}

int main(int argc, char **argv) {
#ifdef IK
    gpt_params params;
    if (!gpt_params_parse(argc, argv, params)) return 1;
#else
    common_params params;
    if (!common_params_parse(argc, argv, params, LLAMA_EXAMPLE_COMMON)) return 1;
#endif
    params.cb_eval = on_node;
    params.warmup = false;
    llama_backend_init();
    llama_numa_init(params.numa);
#ifdef IK
    llama_context *context = llama_init_from_gpt_params(params).context;
#else
    const auto loaded = common_init_from_params(params);
    llama_context *context = loaded->context();
#endif
    if (!context) return 1;
    if (const char *path = std::getenv("WINDOWS")) return write_logits(context, path), 0;
    std::cout << "\nrate 0" << std::endl;  // it has loaded
    for (int depth, tokens, steps; std::cin >> depth >> tokens >> steps;) {
        const double result = rate(context, depth, tokens, steps);
        if (caches.empty()) throw std::runtime_error("no KV cache in F16 was found");
        std::cout << "\nrate " << result << std::endl;
    }
}
