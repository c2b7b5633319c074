// Writes the float32 logits of llama.cpp's DSpark drafts: dspark MODEL.gguf DRAFT.gguf OUT.bin BLOCK ID...
// The model reads the ids and picks its likeliest token, and the draft layers guess BLOCK tokens after that one.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama-ext.h"
#include "llama.h"

static llama_context *open_model(const char *path, int tokens, llama_context *target) {
    llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    if (!model) exit(1);
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = tokens + 256;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.ctx_other = target;
    llama_context *context = llama_init_from_model(model, params);
    if (!context) exit(1);
    return context;
}

// Runs either the ids, or `count` rows of features.
static void run(llama_context *context, int first, int count, llama_token *ids, float *features) {
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    batch.token = ids;
    batch.embd = features;
    for (int i = 0; i < count; i++) {
        batch.pos[i] = first + i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = ids != nullptr;
    }
    if (llama_decode(context, batch)) exit(1);
}

int main(int argc, char **argv) {
    if (argc < 6) return 2;
    const int block = atoi(argv[4]);
    std::vector<llama_token> ids;
    for (int i = 5; i < argc; i++) ids.push_back(atoi(argv[i]));
    const int count = ids.size();
    llama_backend_init();
    llama_context *target = open_model(argv[1], count, nullptr);
    llama_context *draft = open_model(argv[2], count, target);
    const llama_model *draft_model = llama_get_model(draft);
    const llama_vocab *vocab = llama_model_get_vocab(draft_model);
    const int vocabulary = llama_vocab_n_tokens(vocab);
    const int hidden = llama_model_n_embd(llama_get_model(target));
    const int32_t *layers = llama_model_target_layer_ids(draft_model);
    const int layer_count = llama_model_target_layer_ids_n(draft_model);
    for (int k = 0; k < layer_count; k++) llama_set_embeddings_layer_inp(target, layers[k], true);
    llama_set_causal_attn(draft, false);

    run(target, 0, count, ids.data(), nullptr);
    const float *last = llama_get_logits_ith(target, count - 1);
    std::vector<llama_token> noisy(block, llama_vocab_mask(vocab));
    noisy[0] = std::max_element(last, last + vocabulary) - last;
    std::vector<float> features;
    for (int i = 0; i < count; i++) {
        for (int k = 0; k < layer_count; k++) {
            const float *row = llama_get_embeddings_layer_inp(target, layers[k]) + i * hidden;
            features.insert(features.end(), row, row + hidden);
        }
    }
    run(draft, 0, count, nullptr, features.data());
    run(draft, count, block, noisy.data(), nullptr);
    FILE *out = fopen(argv[3], "wb");
    if (!out) return 1;
    for (int i = 0; i < block; i++) fwrite(llama_get_logits_ith(draft, i), 4, vocabulary, out);
    return fclose(out);
}
